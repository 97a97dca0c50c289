"""What users' callbacks have done to the network's parts."""

from torch.nn import Module, Parameter

from mlm_pretrain.common import UserError
from mlm_pretrain.models.forward import Network
from mlm_pretrain.models.tuned.embedding import has_hooks


class NetworkChanges:
    """The network as the optimizer, the other ranks and the checkpoints know it. `held` is what --freeze holds."""

    def __init__(self, network: Network, held: dict[str, Parameter]) -> None:
        self._network, self._held = network, held
        self._weights, self._modules = network.state_dict(keep_vars=True), dict(network.named_modules())

    def refuse_changes(self) -> None:
        now, before = self._network.state_dict(keep_vars=True), self._weights
        if changed := [name for name in now | before if now.get(name) is not before.get(name)]:
            raise UserError(
                f"A callback has added, removed or replaced the model's weight {changed[0]}, as LoRA does. "
                "The optimizer and the checkpoints cannot follow that. Change weights in place, or train fewer of them "
                "with --freeze."
            )
        if thawed := [name for name, parameter in self._held.items() if parameter.requires_grad]:
            raise UserError(
                f"A callback has unfrozen {thawed[0]}, which --freeze holds. Let the callback freeze it too."
            )

    def expecting_calls(self) -> list[str]:
        """The modules that have hooks, another `forward`, or are new. The network itself has the empty name."""

        def is_changed(name: str, module: Module) -> bool:
            return has_hooks(module) or "forward" in vars(module) or module is not self._modules.get(name)

        return [name for name, module in self._network.named_modules() if is_changed(name, module)]
