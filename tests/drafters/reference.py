"""Each method's maths, without a cache and in its paper's own row convention.

A reference answers one question: after `text`, whose last token is the anchor, and the guesses on `path`, what
are the logits of the next token?
"""

from dataclasses import dataclass, field
from functools import cache

import torch
from torch.nn import functional

HEADS, KV_HEADS, EPS = 4, 2, 1e-6


class Target:
    def __init__(self, model):
        self.model = model.requires_grad_(False)
        self.embedding, self.head = model.model.embed_tokens.weight, model.lm_head.weight
        self._seen = {}

    def states(self, text):
        """[layer, position, H]: what enters each layer, and last the final state, for all but the anchor."""
        known = tuple(text[:-1])
        if known not in self._seen:
            self.learn(known)
        return self._seen[known]

    def learn(self, text):
        """The model is causal, so one pass serves every prefix."""
        states = torch.cat(self.model.model(torch.tensor([text]), output_hidden_states=True).hidden_states)
        self._seen |= {tuple(text[:end]): states[:, :end] for end in range(1, len(text) + 1)}


@dataclass(frozen=True)
class Scope:
    """The tensors under a prefix."""

    tensors: dict
    prefix: str = ""

    def __truediv__(self, name):
        return Scope(self.tensors, f"{self.prefix}{name}.")

    def __contains__(self, name):
        return f"{self.prefix}{name}.weight" in self.tensors

    def __getitem__(self, name):
        return self.tensors[self.prefix + name]

    def linear(self, name, *inputs):
        bias = self.tensors.get(f"{self.prefix}{name}.bias")
        return functional.linear(torch.cat(inputs, -1), self[f"{name}.weight"], bias)

    def norm(self, name, x):
        return functional.rms_norm(x, x.shape[-1:], self[f"{name}.weight"], EPS)

    def mlp(self, x):
        return self.linear(
            "mlp.down_proj", functional.silu(self.linear("mlp.gate_proj", x)) * self.linear("mlp.up_proj", x)
        )

    def attention(self, x, sees, theta, stretch=1):
        """Row t of `x` stands at position t. The last len(sees) rows ask, and `sees` [queries, keys] is their mask."""
        own = self / "self_attn"

        def project(name, heads, rotated=True):
            y = own.linear(f"{name}_proj", x).unflatten(1, (heads, -1))
            if rotated:
                y = own.norm(f"{name}_norm", y) if f"{name}_norm" in own else y
                half = y.shape[2] // 2
                angle = torch.arange(len(x))[:, None, None] / stretch * theta ** -(torch.arange(half) / half)
                turned = torch.complex(y[..., :half], y[..., half:]) * torch.polar(torch.ones(1), angle)
                y = torch.cat([turned.real, turned.imag], 2)
            return y.repeat_interleave(HEADS // heads, 1).transpose(0, 1)

        query, key, value = project("q", HEADS)[:, -len(sees) :], project("k", KV_HEADS), project("v", KV_HEADS, False)
        weights = (query @ key.mT / key.shape[2] ** 0.5).masked_fill(~sees, -torch.inf).softmax(2)
        return own.linear("o_proj", (weights @ value).transpose(0, 1).flatten(1))

    def layer(self, residual, x, theta, window=None, stretch=1):
        """A causal layer whose attention reads `x`."""
        back = torch.arange(len(x))[:, None] - torch.arange(len(x))
        residual = residual + self.attention(x, (back >= 0) & (back < (window or len(x))), theta, stretch)
        return residual + self.mlp(self.norm("post_attention_layernorm", residual))


@dataclass(eq=False)
class Draft:
    target: Target
    tensors: dict
    theta: float = 10000.0
    stretch: float = 1  # of linear RoPE scaling
    taps: tuple = (-1,)
    windows: tuple = (None,)  # one for each layer

    @property
    def weights(self):
        return Scope(self.tensors)

    def tapped(self, text):
        return list(self.target.states(text)[list(self.taps)])

    def embed(self, tokens):
        return self.tensors.get("embed_tokens.weight", self.target.embedding)[list(tokens)]

    @property
    def tokens(self):
        """Of the head's outputs."""
        offsets = self.tensors.get("d2t", torch.zeros(len(self.target.head), dtype=torch.long))
        return torch.arange(len(offsets)) + offsets

    def head(self, final):
        return (self.tensors.get("lm_head.weight", self.target.head[self.tokens]) @ final)[: len(self.tokens)]

    def outputs(self, text, path):
        return self.head(self.final(text, path))

    def logits(self, text, path):
        """Over the target's vocabulary."""
        return torch.full((len(self.target.head),), -torch.inf).index_copy(0, self.tokens, self.outputs(text, path))

    def confidence(self, text, path):
        return None


class Recurrent(Draft):
    """Row t holds token t + 1 and the feature of position t. A guess's row holds its parent's output instead."""

    def features(self, text):
        return self.tapped(text)[0]

    @cache  # noqa: B019 (references last as long as the tests)
    def run(self, text, path):
        """The rows' features, and the last row's output and final state."""
        if path:
            earlier, handed, _ = self.run(text, path[:-1])
            features = torch.cat([earlier, handed[None]])
        else:
            features = self.features(text)
        out, final = self.rows(self.embed(text[1:] + path), features)
        return features, out[-1], final[-1]

    def final(self, text, path):
        return self.run(text, path)[2]

    def later_layers(self, x):
        for index, window in enumerate(self.windows[1:], 1):
            layer = self.weights / f"layers.{index}"
            x = layer.layer(x, layer.norm("input_layernorm", x), self.theta, window)
        return x


class Eagle(Recurrent):
    def rows(self, embedded, features):
        x = self.weights.linear("fc", embedded, features)
        out = self.later_layers((self.weights / "layers.0").layer(x, x, self.theta, self.windows[0]))
        return out, out


@dataclass(eq=False)
class Eagle3(Recurrent):
    norm_before_residual: bool = False
    norm_output: bool = False

    def features(self, text):
        weights, taps = self.weights, self.tapped(text)
        if "fc_norm.0" in weights:
            taps = [weights.norm(f"fc_norm.{index}", tap) for index, tap in enumerate(taps)]
        joined = torch.cat(taps, 1)
        joined = weights.norm("input_norm", joined) if "input_norm" in weights else joined
        return weights.linear("fc", joined) if "fc" in weights else joined

    def rows(self, embedded, features):
        layer = self.weights / ("midlayer" if "midlayer.hidden_norm" in self.weights else "layers.0")
        normed = layer.norm("hidden_norm", features)
        x = torch.cat([layer.norm("input_layernorm", embedded), normed], 1)
        residual = normed if self.norm_before_residual else features
        out = self.later_layers(layer.layer(residual, x, self.theta, self.windows[0], self.stretch))
        final = self.weights.norm("norm", out)
        return final if self.norm_output else out, final


class Mtp(Recurrent):
    def module(self, index, embedded, features):
        """MiMo puts the feature first, and blanks the embedding of row 0."""
        module = self.weights / f"model.mtp_layers.{index}"
        embedded = embedded * (torch.arange(len(embedded)) > 0)[:, None]
        x = module.linear(
            "input_proj", module.norm("hidden_layernorm", features), module.norm("token_layernorm", embedded)
        )
        out = module.layer(x, module.norm("input_layernorm", x), self.theta)
        return out, module.norm("final_layernorm", out)

    def rows(self, embedded, features):
        _, final = self.module(0, embedded, features)
        return final, final


@dataclass(eq=False)
class MultiLayer(Mtp):
    """Row t of module j holds token t + 1 + j."""

    chained: bool = False

    @cache  # noqa: B019
    def run(self, text, path):
        features = self.run(text, path[:-1])[1] if path and self.chained else self.features(text)
        out, final = self.module(len(path), self.embed((text + path)[1 + len(path) :]), features)
        return features, out, final[-1]


@dataclass(eq=False)
class Block(Draft):
    """DFlash, DFlash 2 and DSpark. Which heads there are follows from the tensors."""

    rows: int = 5
    mask: int | torch.Tensor = 260
    predicts_next: bool = False
    causal: tuple = (False, False)
    window_from_anchor: bool = False
    context_window: int | None = None
    embedding_scale: float = 1
    logit_scale: float = 1
    logit_cap: float | None = None
    candidates: int = 8
    windows: tuple = field(default=(None, None))

    @cache  # noqa: B019
    def block(self, text):
        weights, anchor = self.weights, len(text) - 1
        context = weights.norm("hidden_norm", weights.linear("fc", *self.tapped(text)))
        mask = self.embed([self.mask]) if isinstance(self.mask, int) else self.mask[None]
        y = torch.cat([self.embed(text[-1:]), *[mask] * (self.rows - 1)]) * self.embedding_scale
        key, query = torch.arange(anchor + self.rows), anchor + torch.arange(self.rows)[:, None]
        for index, (window, causal) in enumerate(zip(self.windows, self.causal, strict=True)):
            sees = (key <= query) | (not causal)
            if window:
                sees &= key >= anchor - window if self.window_from_anchor else (query - key).abs() < window
            if self.context_window:
                sees &= key >= anchor - self.context_window
            layer = weights / f"layers.{index}"
            x, after = _convolved(layer / "attention_conv", layer.norm("input_layernorm", y))
            y = y + after(layer.attention(torch.cat([context, x]), sees, self.theta))
            x, after = _convolved(layer / "mlp_conv", layer.norm("post_attention_layernorm", y))
            y = y + after(layer.mlp(x))
        return weights.norm("norm", y)[0 if self.predicts_next else 1 :]

    def final(self, text, path):
        return self.block(text)[len(path)]

    def outputs(self, text, path):
        final, previous = self.final(text, path), (text + path)[-1]
        logits = self.head(final) * self.logit_scale
        if self.logit_cap:
            logits = self.logit_cap * (logits / self.logit_cap).tanh()
        if "markov_head.markov_w1" in self.weights:
            return logits + self.weights.linear("markov_head.markov_w2", self.markov(text, path)[0])
        selector = self.weights / "candidate_selector"
        if "hidden_projection" in selector:
            before, after = (
                selector[f"{name}_codebook" + ".weight" * (f"{name}_codebook" in selector)]
                for name in ("predecessor", "successor")
            )
            rescored = logits + after @ (before[previous] * selector.linear("hidden_projection", final))
            return rescored.masked_fill(logits < logits.topk(self.candidates).values[-1], -torch.inf)
        return logits

    def markov(self, text, path):
        """The bias before its projection, and the recurrent state."""
        head, final = self.weights / "markov_head", self.final(text, path)
        token = head["markov_w1.weight"][(text + path)[-1]]
        if "gate_proj" in head:
            return head.linear("gate_proj", final, token).sigmoid() * token, None
        if "joint_proj" in head:
            state = self.markov(text, path[:-1])[1] if path else torch.zeros_like(token)
            gate, candidate, output = head.linear("joint_proj", state, token, final).chunk(3)
            return output.tanh(), gate.sigmoid() * state + (1 - gate.sigmoid()) * candidate.tanh()
        return token, None

    def confidence(self, text, path):
        if "confidence_head.proj" not in self.weights:
            return None
        inputs = [self.final(text, path)]
        if self.tensors["confidence_head.proj.weight"].shape[1] > len(inputs[0]):
            inputs.append(self.tensors["markov_head.markov_w1.weight"][(text + path)[-1]])
        return float(self.weights.linear("confidence_head.proj", *inputs).sigmoid())


def _convolved(scope, x):
    """A sublayer's filtered input, and the filter of its output."""
    if "kernel_projection" not in scope:
        return x, lambda y: y
    base = scope["base_kernel"]
    delta = scope.linear("kernel_projection", x).unflatten(1, (2, base.shape[1], -1))
    kernel = base + delta.repeat_interleave(x.shape[1] // delta.shape[3], 3)

    def convolve(side, y):
        taps = range(base.shape[1])
        return torch.stack([sum(kernel[r, side, t] * y[r - t] for t in taps if t <= r) for r in range(len(y))])

    return convolve(0, x), lambda y: convolve(1, y)


@dataclass(eq=False)
class Whole(Draft):
    """STANDALONE and SELF: a model of transformers that reads the whole text."""

    model: torch.nn.Module = None

    @cache  # noqa: B019
    def _after(self, tokens):
        with torch.no_grad():
            return self.model(torch.tensor([tokens]), use_cache=False, logits_to_keep=1).logits[0, -1]

    def outputs(self, text, path):
        return self._after(text + path)[: len(self.tokens)]
