"""What particular architectures prefer. An override sets only overridable fields, and never one that the user gave."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from forerun.config.view import Choice, Choices, Pass, View


@dataclass(frozen=True)
class Override:
    """Constants apply first, then each function. The last writer wins."""

    constants: Mapping[str, Choice] = field(default_factory=dict)
    functions: Sequence[Pass] = ()


def llama_eagle_tree(view: View) -> Choices:
    shape = {"speculative_num_steps": 5, "speculative_eagle_topk": 4, "speculative_num_draft_tokens": 8}
    eagle = view["speculative_algorithm"] in ("EAGLE", "EAGLE3", "NEXTN") and not view["enable_multi_layer_eagle"]
    if not eagle or not all(map(view.is_open, shape)):
        return {}
    return {name: Choice(value, "SGLang's EAGLE shape for Llama targets") for name, value in shape.items()}


OVERRIDES: Mapping[str, Override] = {"LlamaForCausalLM": Override(functions=(llama_eagle_tree,))}
