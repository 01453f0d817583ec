"""A training run from start to finish."""

import gc
import shlex
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import asdict, replace
from typing import Any

import torch

from forerun import __version__
from forerun.config.resolve import resolve
from forerun.config.settings import Settings, flag
from forerun.engine.launch import gather_facts
from forerun.errors import LaunchError
from forerun.training.answers import AnswerFile, Question, write_answers
from forerun.training.card import model_card, target_name
from forerun.training.folder import ANSWERS, Folder
from forerun.training.loop import Progress, run_steps
from forerun.training.needs import estimate
from forerun.training.options import Options
from forerun.training.recipe import Recipe, asked_for, choose_recipe
from forerun.training.target import Target, TargetFiles
from forerun.training.team import Team
from forerun.training.texts import Corpus, Text, VerbatimEncoder, read_corpus
from forerun.training.trainer import Trainer


def train(given: Mapping[str, Any], options: Options) -> dict[str, Any] | None:
    """`given` holds the target's checked settings. Returns the summary that is saved with the draft."""
    team = Team.from_environment()
    given, settings = prepare_device(given, team)
    files = TargetFiles(settings, options.max_length)
    with team.joined(files.device), ExitStack() as held:
        run = _Run(given, files, options, team, held)
        if options.dry_run:
            return None
        try:
            return run.train(*run.answered())
        except torch.OutOfMemoryError:
            raise LaunchError(
                f"{files.device} ran out of memory. Lower --batch-tokens, with which a saved run can resume."
            ) from None


def prepare_device(given: Mapping[str, Any], team: Team) -> tuple[dict[str, Any], Settings]:
    """This process's settings. Speculation only serves to write the answers, and in full batches it gains little."""
    given = dict(given)
    given.setdefault("speculative_algorithm", "NGRAM")
    if given.get("tp_size", 1) != 1 or given.get("dp_size", 1) != 1:
        raise LaunchError("Training holds the whole target on each device. For several, start it with torchrun.")
    if team.local_rank:
        given["base_gpu_id"] = given.get("base_gpu_id", 0) + team.local_rank
    settings = resolve(given, gather_facts(given)).settings
    if settings.speculative_simulate_acc_len is not None:
        raise LaunchError("Simulated acceptance would falsify the answers. Unset it, and SGLANG_SIMULATE_ACC_LEN.")
    if settings.device == "cpu":
        torch.set_num_threads(settings.cpu_threads)
    return given, settings


class _Run:
    def __init__(
        self, given: dict[str, Any], files: TargetFiles, options: Options, team: Team, held: ExitStack
    ) -> None:
        """Checks all that can be checked, and states the needs."""
        self._given, self._files, self._options, self._team = given, files, options, team
        self._folder = folder = Folder(options.output)
        self._target_name = target_name(files.settings.model_path)  # while a local path still resolves to a directory
        team.first(lambda: folder.check(options.overwrite))
        self._corpus = corpus = self._read_corpus()
        tokens = sum(len(text.tokens) + options.max_new_tokens * (not text.answers) for text in corpus.training)
        self._recipe = choose_recipe(options, files, team.size, tokens)
        self._identity = {
            "the target": files.fingerprint(),
            "the data": corpus.digest(),
            "--max-new-tokens": options.max_new_tokens,
            "--temperature": options.temperature,
        }
        if any(other != self._identity for other in team.gather(self._identity)):
            raise LaunchError("The processes have different targets, data or flags.")
        if not options.dry_run:
            team.first(lambda: folder.claim(options.overwrite, held))
        self._progress = Progress()
        self._resumed = self._resume(team.first(folder.saved_notes))

        fingerprint = str(self._identity["the target"])
        self._file = team.first(
            lambda: AnswerFile(options.answers) if options.answers else AnswerFile.find_default(fingerprint)
        )
        self._questions = [self._question(text, options.temperature) for text in corpus.training if not text.answers]
        self._held_out = [self._question(text, 0.0) for text in corpus.held_out]
        questions = self._questions + self._held_out
        self._answers = team.first(lambda: self._read_completions(questions))
        self._unanswered = list({it.key: it for it in questions if it.key not in self._answers}.values())
        self._window = self._state_needs(corpus, tokens)
        if self._resumed and self._unanswered:
            team.say(
                f"warning: {self._file.path} lacks {len(self._unanswered):,} completions of the run being resumed, so "
                "they will be generated again. If they are in another file, interrupt and pass it as --answers."
            )

    def answered(self) -> tuple[list[Text], list[Text]]:
        """The texts to train on, and those to measure on."""
        if self._unanswered:
            self._team.say("")
            self._answers |= write_answers(
                self._given, self._unanswered, self._corpus.end_tokens, self._file, self._team
            )
            gc.collect()  # so that the target is never held twice

        def answer(questions: list[Question]) -> list[Text]:
            texts = (question.prompt.answered(self._answers[question.key]) for question in questions)
            return [text for text in texts if text.roots]

        training = [text for text in self._corpus.training if text.answers] + answer(self._questions)
        if not training:
            raise LaunchError("The target ended every answer at its first token, so there is nothing to learn from.")
        return training, answer(self._held_out)

    def train(self, texts: list[Text], held_out: list[Text]) -> dict[str, Any]:
        files, options, team, folder, progress = self._files, self._options, self._team, self._folder, self._progress
        trainer = Trainer(Target(files), self._recipe, texts, self._window, options.seed, team)
        if self._resumed:
            team.first(lambda: folder.restore(trainer.state()))
            trainer.feed.taken = progress.taken
        team.copy_first(trainer.state().values())

        def save() -> None:
            progress.taken = trainer.feed.taken
            notes = {"identity": self._identity, "recipe": asdict(self._recipe), "progress": asdict(progress)}
            team.first(lambda: folder.save_state(trainer.state(), notes))

        steps = run_steps(trainer, trainer.reader.read(team.share(held_out)), progress, options, team, save)
        on_cpu = files.device.type == "cpu"
        device = "CPU thread" if on_cpu else torch.get_device_module(files.device).get_device_name(files.device)
        summary = {
            "forerun": __version__,
            "target": self._target_name,
            "hardware": f"{team.size * (files.settings.cpu_threads if on_cpu else 1)} x {device}",
            "recipe": asdict(self._recipe),
            "progress": asdict(progress),
            "conversations": len(texts),
            "answer_tokens": sum(text.roots + len(text.answers) for text in texts),
            "held_out_lines": [text.line for text in held_out],
            "tokens_per_step": steps.tokens_per_step,
        }
        team.first(lambda: folder.save_draft(trainer.draft(), trainer.config, summary, model_card(summary)))
        command = ["forerun", "serve", files.settings.model_path, "--speculative-draft-model-path", str(folder.path)]
        team.say(f"\nThe draft is ready:\n\n  {shlex.join(command)}")
        return summary

    def _read_corpus(self) -> Corpus:
        """Encode the data as the server would, unless a saved run encoded it verbatim."""
        files, notes = self._files, self._team.first(self._folder.saved_notes)
        arguments = files.settings, self._options, files.max_length, files.sizes.vocabulary, files.end_tokens
        corpus = read_corpus(*arguments)
        if notes and not self._options.overwrite and notes["identity"]["the data"] != corpus.digest():
            return read_corpus(*arguments, VerbatimEncoder)  # `_resume` refuses the run if this differs too.
        return corpus

    def _read_completions(self, questions: list[Question]) -> dict[str, list[int]]:
        """Earlier releases kept completions in the output directory. Such a file is merged into `self._file`."""
        output_directory, vocabulary_size = self._options.output.resolve(), self._files.sizes.vocabulary
        completions = self._file.read(questions, vocabulary_size)
        legacy_file = AnswerFile(output_directory / ANSWERS)
        if self._file.path.parent.resolve().is_relative_to(output_directory):
            self._team.say(f"warning: {self._file.path} can repeat private prompts. Do not publish it with the draft.")
        elif legacy_file.has_header():
            completions |= legacy_file.read(questions, vocabulary_size)
            if not self._options.dry_run:
                legacy_file.move_to(self._file)
                self._team.say(f"Moved {legacy_file.path} into {self._file.path}")
        return completions

    def _question(self, prompt: Text, temperature: float) -> Question:
        most = min(self._options.max_new_tokens, self._files.max_length - len(prompt.tokens))
        settings = self._files.settings
        target = f"{self._identity['the target']} {settings.dtype} {settings.kv_cache_dtype}"
        return Question.ask(target, prompt, most, temperature)

    def _resume(self, notes: dict[str, Any] | None) -> bool:
        """A saved run keeps its recipe, but for the parts that decide no tensor's shape or meaning."""
        if notes is None:
            return False
        saved, asked = Recipe.from_json(notes["recipe"]), asked_for(self._options)
        pace = {name: asked.pop(name) for name in ("batch_tokens", "reuse", "learning_rate") if name in asked}
        differing = [name for name, value in self._identity.items() if notes["identity"][name] != value]
        differing += [flag(name) for name, value in asked.items() if vars(saved)[name] != value]
        if differing and not self._options.overwrite:
            raise LaunchError(
                f"{self._folder.path} holds an unfinished run that differs in {' and '.join(differing)}. "
                "Repeat its command to resume it, or give --overwrite to start afresh."
            )
        if not differing:
            self._recipe, self._progress = replace(saved, **pace), Progress(**notes["progress"])
        return not differing

    def _state_needs(self, corpus: Corpus, tokens: int) -> int:
        files, options, team, recipe = self._files, self._options, self._team, self._recipe
        unwritten = sum(question.max_new_tokens for question in self._unanswered)
        held_out = sum(len(it.prompt.tokens) + it.max_new_tokens for it in team.share(self._held_out))
        sharing = team.local_size if files.device.type == "cpu" else 1
        needs = estimate(recipe, files, tokens, held_out, unwritten, options.output, sharing)
        left_out = f", {corpus.too_long:,} left out as longer than {files.max_length} tokens" if corpus.too_long else ""
        length = f"{options.minutes:g} minutes" if options.steps is None else f"{options.steps:,} steps"
        team.say(
            f"Draft   {recipe.algorithm} with {needs.parameters / 1e6:,.1f}M weights to train: "
            + " ".join(f"{flag(name)} {_typed(value)}" for name, value in asdict(recipe).items() if name in _SHOWN)
            + f"\nData    {len(corpus.training):,} conversations, {len(corpus.held_out)} held out{left_out}; "
            f"the target has {len(self._unanswered):,} to answer\n"
            f"Answers {self._file.path}\n"
            f"Time    {length} on {files.device.type}"
            + (f" in {team.size} processes" if team.size > 1 else "")
            + (f", resuming at step {self._progress.steps:,}" if self._resumed else "")
            + f"\n{needs}"
        )
        needs.check_memory()
        team.first(lambda: needs.check_disk(options.output))
        return needs.window


_SHOWN = ("layers", "guesses", "taps", "draft_vocab_size", "batch_tokens", "reuse", "learning_rate")


def _typed(value: Any) -> str:
    return ",".join(map(str, value)) if isinstance(value, tuple) else f"{value:.2g}" if 0 < value < 1 else str(value)
