"""A stand-in for the core that plays given runs of tokens, so that a test decides where each boundary falls."""

import threading
import time

from forerun.config.settings import OPTIONS
from forerun.engine.messages import Ready, Update
from forerun.errors import RequestError
from tests.tiny import END, VOCABULARY, byte_tokenizer

TOKENIZER = byte_tokenizer()


def ids(text):
    return TOKENIZER.encode(text)


def logprob(position):
    return -1 - position / 8


def updates(job, runs):
    """Each run's last token is the target's own. The first run comes from the prompt."""
    done = 0
    for run in runs:
        tokens, finish = [], None
        for token in run:
            tokens.append(token)
            if token in job.end_tokens or done + len(tokens) == job.max_new_tokens:
                finish = "end" if token in job.end_tokens else "length"
                break
        sources = (["lookup"] * (len(run) - 1) + [None])[: len(tokens)]
        logprobs = top = None
        if job.top_logprobs is not None:
            logprobs = [logprob(done + at) for at in range(len(tokens))]
            top = [[(token, value)][: job.top_logprobs] for token, value in zip(tokens, logprobs, strict=True)]
        yield Update(job.id, tokens, finish, 7 if done else None, sources, logprobs, top, 0, 0)
        done += len(tokens)
        if finish:
            return


class ScriptedCore:
    """Every job gets `runs`. One that outlasts them stays running, with nothing to say."""

    def __init__(self, folder, sampling_defaults_of_model=None, **settings):
        values = {name: option.default for name, option in OPTIONS.items()}
        values |= {"served_model_name": "scripted", "max_running_requests": 2, "speculative_drafters": ("NGRAM",)}
        folder = folder and str(folder)
        self.ready = Ready(
            values | settings, folder, VOCABULARY, 512, 4096, [END], sampling_defaults_of_model or {}, "llama", [], 0
        )
        self.runs = [ids("ok"), [END]]
        self.jobs = []
        self.running = {}
        self.flushes = 0
        self.weights = "first"
        self.served_by = {}
        self.closed = False
        self.fault = None
        self.unstuck = threading.Event()
        self.unstuck.set()

    @property
    def idle(self):
        return not self.running

    def submit(self, job):
        self.jobs.append(job)
        self.served_by[job.id] = self.weights
        self.running[job.id] = updates(job, self.runs)

    def abort(self, job_id):
        self.running.pop(job_id, None)

    def step(self):
        self.unstuck.wait()
        time.sleep(0.001)
        if self.fault:
            raise self.fault
        made = [update for script in self.running.values() if (update := next(script, None))]
        for update in made:
            if update.finish:
                del self.running[update.id]
        return made

    def flush(self):
        assert self.idle
        self.flushes += 1

    def update_weights_from_disk(self, path):
        assert self.idle
        if path == "broken":
            raise RequestError("broken has no weights")
        self.weights = path

    def stats(self):
        return {"num_running_reqs": len(self.running), "num_waiting_reqs": 0, "num_used_tokens": 16 * len(self.running)}

    def close(self):
        self.closed = True


def eventually(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)
