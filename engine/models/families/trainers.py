"""What the models of training scripts share: their sizes are read off their tensors."""

from collections.abc import Callable
from dataclasses import replace
from itertools import count
from typing import NamedTuple

from engine.errors import LoadError
from engine.models.architecture import AttentionShape, Part
from engine.models.families.hub_config import ACTIVATIONS, HubConfig, Size, unsupported
from engine.models.families.hyperparameters import FLAG, ROPE_INTERLEAVED, Hyperparameters, spellings
from engine.models.families.layouts import OWN_CLASS
from engine.models.layout import Layout, TensorNames
from engine.models.rotary import Positive
from engine.models.weights import Tensors, Weights


class Trainer(NamedTuple):
    name: str
    marker: str  # a tensor that tells its models from the others'
    describe: Callable[[Hyperparameters, Tensors], Weights]
    # Keys of its own config that the tensors make needless, or that matter only in training.
    idle_keys: tuple[str, ...] = ()
    derived_keys: tuple[str, ...] = ()  # its config saves them, but works them out from others
    has_activation_key: bool = False  # if not, a config that has one belongs to changed code


class Keys(NamedTuple):
    """What a trainer calls the settings that most models have. The defaults are transformers' names."""

    layers: str = "num_hidden_layers"
    width: str = "hidden_size"
    mlp_width: str = "intermediate_size"
    heads: str = "num_attention_heads"
    kv_heads: str = "num_key_value_heads"
    head_width: str = "head_dim"
    context: str = "max_position_embeddings"
    epsilon: str = "rms_norm_eps"
    rope_theta: str = "rope_theta"
    activation: str = "hidden_act"
    vocab_size: str = "vocab_size"


class Heads(NamedTuple):
    queries: int
    keys: int
    width: int


def with_rotary_layout(weights: Weights, settings: Hyperparameters) -> Weights:
    """Code rotates either the two halves of a head or its adjacent pairs, and the tensors are the same."""
    mixers = [layer.mixer for layer in weights.architecture.layers]
    rotating = [mixer for mixer in mixers if isinstance(mixer, AttentionShape) and mixer.rotary]
    if not rotating:
        return weights
    # `Weights` reorders whole heads, in projections that are stored apart, and leaves their norms alone.
    can_reorder = len(weights.names.weights("qkv", 0)) == 3 and all(
        each.rotary and 2 * len(each.rotary.frequencies) == each.head_width and not each.qk_norm
        for each in rotating
    )
    if not can_reorder:
        if settings.find(ROPE_INTERLEAVED, bool):
            raise unsupported(ROPE_INTERLEAVED, True)
        return weights
    interleaved = settings.assume(ROPE_INTERLEAVED, bool, weights.layout.adjacent_pairs)
    return Weights(weights.architecture, replace(weights.layout, adjacent_pairs=interleaved), weights.tensors)


def shape_of(state: Tensors, name: str) -> tuple[int, int]:
    if name not in state or len(state[name].shape) != 2 or 0 in state[name].shape:
        raise LoadError(f"The weights lack the tensor {name}. {OWN_CLASS}")
    return state[name].shape[0], state[name].shape[1]


class Sizes:
    """A network's sizes. Each is checked against the config, where that has it."""

    def __init__(self, settings: Hyperparameters, state: Tensors, layout: Layout, keys: Keys) -> None:
        self._settings, self._state, self._layout, self._keys = settings, state, layout, keys
        self._names = TensorNames(layout, state)
        # Of two tied tensors, safetensors keeps either.
        only_head = self.has("head") and not self.has("embedding")
        self.vocab_size, self.width = self.matrix("head" if only_head else "embedding")
        self.tied_head = not (self.has("head") and self.has("embedding"))
        self.layers = next(layer for layer in count(1) if not self.has("attention_out", layer))
        self.experts = self.matrix("router", 0)[0] if self.has("router", 0) else 0
        self.mlp_width = self._expert_width() if self.experts else self.matrix("mlp_out", 0)[1]

        settings.measure(keys.width, self.width)
        settings.measure(keys.layers, self.layers)
        # A script may pad or round these two after it has saved its config.
        settings.measure(keys.vocab_size, self.vocab_size, checks_saved=False)
        settings.measure(keys.mlp_width, self.mlp_width, checks_saved=False)

    def _expert_width(self) -> int:
        stored = self._state.get(self._names.weights("experts_out", 0)[0])
        is_stacked = stored and len(stored.shape) == 3
        return stored.shape[2] if stored and is_stacked else self.matrix("experts_out", 0)[1]

    def has(self, part: Part, layer: int | None = None) -> bool:
        return part in self._layout.names and self._names.weights(part, layer)[0] in self._state

    def matrix(self, part: Part, layer: int | None = None) -> tuple[int, int]:
        """Its outputs, over all its pieces, and its inputs."""
        shapes = [shape_of(self._state, name) for name in self._names.weights(part, layer)]
        if self._layout.transposed and layer is not None:
            shapes = [(outputs, inputs) for inputs, outputs in shapes]
        return sum(outputs for outputs, _ in shapes), shapes[0][1]

    def biased(self) -> frozenset[Part]:
        parts: set[Part] = self._layout.names.keys() - {"embedding", "positions", "head"}
        return frozenset(part for part in parts if self._names.biases(part, 0)[0] in self._state)

    def positions(self) -> int:
        """The rows of the position table, which are the model's window."""
        rows, _ = self.matrix("positions")
        self._settings.measure(self._keys.context, rows, checks_saved=False)
        return rows

    def context(self, usual: int) -> int:
        """The window of a model with no position table. It changes no logit, so --context may set it."""
        context: int = self._settings.assume(self._keys.context, Size, self._settings.wanted_context or usual)
        return context

    def attention_widths(self) -> tuple[int, int]:
        """Of all the query heads together, and of all the key heads."""
        _, query_width = self.matrix("attention_out", 0)
        return query_width, (self.matrix("qkv", 0)[0] - query_width) // 2

    def heads(self, usual: int | None = None) -> Heads:
        """No shape shows the count, unless each head is normed. `usual` needs other evidence behind it."""
        settings, keys = self._settings, self._keys
        query_width, kv_width = self.attention_widths()
        norm = self._state[self._names.weights("query_norm", 0)[0]] if self.has("query_norm", 0) else None
        if norm and norm.shape and 0 < norm.shape[-1] < query_width:
            heads = query_width // norm.shape[-1]
            settings.measure(keys.heads, heads)
        elif declared := settings.find(keys.heads, Size):
            heads = declared
        elif declared_width := settings.find(keys.head_width, Size):
            heads = max(query_width // declared_width, 1)
        elif usual:
            heads = settings.assume(keys.heads, Size, usual)
        else:
            heads = settings.require(keys.heads, Size, "the number of attention heads")

        width, rest = divmod(query_width, heads)
        if rest or kv_width < width or kv_width % width:
            raise LoadError(
                f"{keys.heads}={heads} does not fit the attention's shape, with {query_width} query and "
                f"{kv_width} key channels. Give the right count with {FLAG}."
            )
        settings.measure(keys.head_width, width, checks_saved=False)
        settings.measure(keys.kv_heads, kv_width // width)
        return Heads(heads, kv_width // width, width)

    def epsilon(self, usual: float) -> float:
        epsilon: float = self._settings.assume(self._keys.epsilon, Positive, usual)
        return epsilon

    def activation(self, usual: str) -> str:
        """One of transformers' names."""
        settings, key = self._settings, self._keys.activation
        is_given = any(name in settings.given for name in spellings(key))
        name = str(settings.find(key, object)).lower()
        if name in ACTIVATIONS:
            return name
        if is_given:
            raise LoadError(f"In {FLAG}, {key} should be one of {', '.join(ACTIVATIONS)}. {OWN_CLASS}")
        # A saved name such as "swiglu" may well mean the usual one.
        settings.assumed[key] = usual
        return usual

    def llama(self, heads: Heads, *, context: int, epsilon: float, rope_theta: float) -> HubConfig:
        """The config of a network like Llama, given the trainer's usual constants."""
        return HubConfig(
            vocab_size=self.vocab_size,
            hidden_size=self.width,
            intermediate_size=self.mlp_width,
            num_hidden_layers=self.layers,
            num_attention_heads=heads.queries,
            num_key_value_heads=heads.keys,
            head_dim=heads.width,
            tie_word_embeddings=True,  # a stored head that differs is used all the same
            hidden_act=self.activation("silu"),
            rms_norm_eps=self.epsilon(epsilon),
            rope_theta=self._settings.assume(self._keys.rope_theta, Positive, rope_theta),
            max_position_embeddings=self.context(context),
        )
