import gc
import os
import signal
from importlib.util import find_spec

import pytest
import torch

gc.set_threshold(50_000)  # Collecting the tests imports large libraries, and full collections would slow that.

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when a kernel is defined
    if find_spec("triton"):
        import triton.language as tl
        from triton.runtime import interpreter

        # The interpreter of Triton 3.6 reads a loop's bounds with int(array of one), which NumPy 2.4 refuses.
        def patch_tensor(tensor, scope, original=interpreter._patch_lang_tensor):
            original(tensor, scope)
            scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

        # It labels a comparison with its operands' type, so a scalar one broadcasts to a mask that 3.9 refuses.
        def binary_op(builder, left, right, op, original=interpreter.InterpreterBuilder.binary_op):
            result = original(builder, left, right, op)
            return interpreter.TensorHandle(result.data, tl.int1) if result.data.dtype == bool else result

        interpreter._patch_lang_tensor, interpreter.InterpreterBuilder.binary_op = patch_tensor, binary_op

# A shell's background job ignores Ctrl-C, and the servers that tests start would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

# Test processes run side by side, and threads that spin would starve each other.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
torch.set_num_threads(2 if "PYTEST_XDIST_WORKER" not in os.environ else 1)


@pytest.fixture(scope="module", autouse=True)
def quick_collection():
    """Closing a core collects garbage, which would otherwise walk all of the imported libraries each time."""
    gc.freeze()
    yield
    gc.unfreeze()
