"""Compiles grammars outside the step loop: first in the sandbox, and then, if that succeeds, in this process."""

from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from threading import Lock

from llguidance import LLTokenizer

from forerun.engine.messages import Ready
from forerun.errors import RequestError
from forerun.grammar import operations, sandbox
from forerun.grammar.operations import CompiledGrammar

_STACK_BYTES = 4 * sandbox.STACK_BYTES  # Whatever compiled in the sandbox must fit with a wide margin.
_SLOW_SECONDS = 0.1


class GrammarCompiler:
    """llguidance releases the GIL while it compiles, so steps continue."""

    def __init__(self, ready: Ready) -> None:
        path = Path(ready.tokenizer_folder or "") / "tokenizer.json"
        has_tokenizer = ready.tokenizer_folder is not None and path.exists()
        self._tokenizer_args = (str(path), ready.vocab_size, ready.end_tokens) if has_tokenizer else None
        self._sandbox = sandbox.Sandbox(self._tokenizer_args)
        self._fast_executor = ThreadPoolExecutor(4, "forerun-grammar")
        self._slow_executor = ThreadPoolExecutor(1, "forerun-grammar-slow")
        self._lock = Lock()
        self._tokenizer: LLTokenizer | None = None

    def measure_compilation(self, grammar: str) -> Future[float]:
        """Compile in the sandbox, for the CPU seconds that it takes. Cancelling the future stops the work."""
        if self._tokenizer is None:
            self._fast_executor.submit(self._load_tokenizer)  # in parallel with the sandbox's own copy
        return self._sandbox.submit("measure_compilation", grammar)

    def compile(self, grammar: str, cpu_seconds: float = 0.0) -> Future[CompiledGrammar]:
        """`grammar` must be trusted, or have passed `measure_compilation` with the result `cpu_seconds`."""
        executor = self._slow_executor if cpu_seconds > _SLOW_SECONDS else self._fast_executor
        return executor.submit(self._compile_on_large_stack, grammar)

    def close(self) -> None:
        self._sandbox.close()
        for executor in (self._fast_executor, self._slow_executor):
            executor.shutdown(wait=False, cancel_futures=True)

    def _compile_on_large_stack(self, grammar: str) -> CompiledGrammar:
        result: Future[CompiledGrammar] = Future()
        operations.start_thread(partial(self._compile_into, result, grammar), _STACK_BYTES)
        return result.result()

    def _compile_into(self, result: Future[CompiledGrammar], grammar: str) -> None:
        try:
            result.set_result(operations.compile_grammar(self._load_tokenizer(), grammar))
        except BaseException as error:
            result.set_exception(error)

    def _load_tokenizer(self) -> LLTokenizer:
        if self._tokenizer_args is None:
            raise RequestError("a grammar needs the model's tokenizer.json")
        with self._lock:
            if self._tokenizer is None:
                self._tokenizer = operations.load_tokenizer(*self._tokenizer_args)
            return self._tokenizer
