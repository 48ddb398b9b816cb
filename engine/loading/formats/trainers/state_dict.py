"""Makes a network of a state dict and of whatever config came with it."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from engine.errors import LoadError
from engine.loading.checkpoint import Assumptions, BuiltInNetwork, Network, UserNetwork
from engine.loading.files.pickles import StandIn
from engine.loading.formats.model_config import given_config, keys_to_read
from engine.loading.formats.trainers.saved_config import flattened
from engine.loading.user.config import ClassConfig
from engine.models.families.hyperparameters import FLAG, Hyperparameters, Source, has_head_count
from engine.models.families.recognise import Recognised, assumptions, recognise, unknown_architecture
from engine.models.families.trainers import with_rotary_layout
from engine.models.weights import Tensors, Weights
from engine.options import EngineOptions

ATTENTION = re.compile(r"att|qkv|query|q_proj|in_proj|\.wq\.")
DEFAULT_HEADS = (
    f"No config gives a head count, so the class's own default holds, if it has one. {FLAG} sets another."
)


@dataclass(frozen=True)
class StateDict:
    tensors: Tensors
    options: EngineOptions
    config: Mapping[str, Any] | StandIn = field(default_factory=dict)  # saved with the tensors
    beside: Source | None = None  # a file's config, which ranks below that
    named_as_minimind: bool = False
    own_keys: tuple[str, ...] = ()  # of --model-config, which the format has read itself

    def settings(
        self, hints: Mapping[str, Any] | None = None, overrides: Mapping[str, Any] | None = None
    ) -> Hyperparameters:
        saved = [Source("the checkpoint's config", flattened(self.config)), *filter(None, [self.beside])]
        return Hyperparameters({**self._given(), **(overrides or {})}, saved, hints, self.options.context)

    def recognised(self) -> Recognised | None:
        model_type = self.settings().find("model_type", object)
        return recognise(self.tensors, model_type, self.named_as_minimind)

    def network(self) -> Network:
        if self.options.model_class:
            return UserNetwork(self._class_config(), self.tensors, self._as_built_in)
        trainer, state = self._known()
        settings = self.settings()
        weights = with_rotary_layout(trainer.describe(settings, state), settings)
        settings.check_read(self._keys_to_read() - set(trainer.idle_keys), trainer.name)
        notices = assumptions(trainer, weights.architecture, settings)
        if self.beside:
            notices = (*notices, f"Its config is {self.beside.name}.")

        def describe_with(changes: Mapping[str, Any]) -> Weights:
            changed = self.settings(overrides={**settings.assumed, **changes})
            return with_rotary_layout(trainer.describe(changed, state), changed)

        model_type = str(settings.find("model_type", object) or "")
        return BuiltInNetwork(
            weights, model_type, notices=notices, assumptions=Assumptions(settings.assumed, describe_with)
        )

    def class_notices(self) -> tuple[str, ...]:
        """The count changes no tensor's shape, so a class with a wrong default would load."""
        if not self.options.model_class:
            return ()
        config = self._class_config()
        is_known = has_head_count(flattened(config)) or has_head_count(config.inferred)
        return (DEFAULT_HEADS,) if not is_known and any(map(ATTENTION.search, self.tensors)) else ()

    def _known(self) -> Recognised:
        if recognised := self.recognised():
            return recognised
        raise unknown_architecture()

    def _as_built_in(self, hints: Mapping[str, Any]) -> Weights:
        trainer, state = self._known()
        settings = self.settings(hints)
        return with_rotary_layout(trainer.describe(settings, state), settings)

    def _class_config(self) -> ClassConfig:
        # A family measures the tensors before it asks for what they do not show.
        settings = Hyperparameters({}, [])
        with suppress(LoadError):
            trainer, state = self._known()
            trainer.describe(settings, state)
        return ClassConfig(
            self.config,
            beside=self.beside.values if self.beside else {},
            given=self._given(),
            must_be_read=self._keys_to_read(),
            tensors=self.tensors,
            measured=settings.measured if not has_head_count(settings.assumed) else without_heads(settings),
        )

    def _given(self) -> dict[str, Any]:
        return {key: value for key, value in given_config(self.options).items() if key not in self.own_keys}

    def _keys_to_read(self) -> set[str]:
        return keys_to_read(self.options) - set(self.own_keys)


def without_heads(settings: Hyperparameters) -> dict[str, Any]:
    """What was measured, less what follows from an assumed head count."""
    return {key: value for key, value in settings.measured.items() if "head" not in key}
