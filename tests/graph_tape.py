"""A CUDA graph recorder for the CPU."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Tape(TorchDispatchMode):
    """Emulates a CUDA graph: it replays operators with the Python values they had."""

    def __init__(self):
        super().__init__()
        self.calls, self.overwritten = [], []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        for parameter, value in zip(operator._schema.arguments, args):
            if parameter.alias_info and parameter.alias_info.is_write:
                self.overwritten += [(tensor, tensor.clone()) for tensor in tree_leaves(value)]
        result = operator(*args, **(kwargs or {}))
        if operator.namespace == "aten" and not operator.is_view:
            self.calls.append((operator, args, kwargs or {}, result))
        return result

    @torch.no_grad()
    def replay(self):
        for operator, args, kwargs, result in self.calls:
            for old, new in zip(tree_leaves(result), tree_leaves(operator(*args, **kwargs))):
                if torch.is_tensor(old) and old is not new:
                    old.data.copy_(new)


class TapeRecorder:
    replay_count = 0

    def reset_pool(self):
        pass

    def warm_up(self, update):
        return update()

    def capture_graph(self, update):
        random_state = torch.get_rng_state()
        with Tape() as tape:
            metrics = update()
        for tensor, value in reversed(tape.overwritten):  # capturing runs nothing
            tensor.data.copy_(value)
        torch.set_rng_state(random_state)

        def replay():
            self.replay_count += 1
            tape.replay()

        return replay, metrics
