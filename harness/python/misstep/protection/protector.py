"""Decides of each window whether the optimizer gets it."""

from __future__ import annotations

import math
import weakref
from typing import Any

import torch

from misstep.attach.deepspeed import LossScale
from misstep.protection.account import Account, Accounts
from misstep.protection.buffers import Buffers
from misstep.protection.evidence import BadLoss, Cause, Evidence
from misstep.protection.gradients import Hidden, norm_beside, norm_of, spoiled_among
from misstep.protection.log import Log
from misstep.protection.ranks import Ranks
from misstep.protection.settings import Settings
from misstep.protection.shards import Shards
from misstep.shards.registry import parameters_of, partitions_of
from misstep.watch.launch import Launch
from misstep.watch.saving import rank_and_count

Optimizer = torch.optim.Optimizer


class OutOfPatience(SystemExit):
    """Not an `Exception`, which a loop that catches those would take for one more bad batch."""


class Protector:
    def __init__(self, settings: Settings, launch: Launch | None, ranks: Ranks, shards: Shards) -> None:
        self.settings = settings
        self.accounts = Accounts(settings)
        self.buffers = Buffers()
        self.evidence = Evidence(settings.folder, launch)
        self.hidden = Hidden()
        self.log = Log()
        self._ranks = ranks
        self._shards = shards
        self._clips: list[tuple[int, torch.Tensor]] = []  # A gradient's identity, and the norm that it was a part of.
        # Of the optimizers that have stepped since the last backward pass: the first, and those that it has judged for.
        self._first: Account | None = None
        self._judged: dict[int, bool] = {}  # By identity: whether it is skipped.

    def backward_begins(self, losses: list[torch.Tensor]) -> None:
        self._first, self._judged, self._clips = None, {}, []
        self.evidence.backward_begins(losses)

    def sum_up(self) -> None:
        self.log.sum_up(has_trained=self.evidence.passes > 0)

    def norm_taken(self, gradient: torch.Tensor, norm: torch.Tensor) -> None:
        """For clipping, after which a spike would no longer show."""
        if self.settings.spike_factor is not None:
            self._clips = [each for each in self._clips if each[0] != id(gradient)] + [(id(gradient), norm)]

    def step_begins(self, optimizer: Optimizer, scaler: Any) -> bool:
        """Its gradient is final. Says whether it is hidden."""
        account = self._account_of(optimizer)
        if id(optimizer) in self._judged:
            return self._follow_first(optimizer, account)
        # Under a scaler the others' gradients may still be scaled, and ZeRO shows only that of its own step.
        is_alone = scaler is not None or partitions_of(optimizer) is not None
        partners = [each for reference in account.partners if (each := reference()) is not None and not is_alone]
        account.partners = []
        parameters = [parameter for each in (optimizer, *partners) for parameter in parameters_of(each)]
        if is_sharded := bool(self._shards.holders_of(parameters)):
            self.evidence.lend_shards()
        is_plain = self.settings.spike_factor is None and not is_sharded
        norm = norm_of(parameters) if is_plain else self._first_norm(optimizer, scaler, parameters)
        # A fused optimizer is called on an overflow too, and is handed the scale and the verdict. ZeRO finds its own.
        if not math.isfinite(norm) and (isinstance(scaler, LossScale) or bool(getattr(optimizer, "found_inf", False))):
            self.overflowed(optimizer, scaler)
            return False
        cause = self._spike(account, parameters, norm) if math.isfinite(norm) else self._nonfinite(account, parameters)
        is_settled = cause is not None or math.isfinite(norm)
        self._judged = {id(each): cause is not None for each in partners if is_settled}
        if cause is None:
            self._apply(account, norm if math.isfinite(norm) else None)
            return False
        self._skip(optimizer, account, cause, scaler)
        self.hidden.hide(parameters_of(optimizer))
        return True

    def step_goes_on(self) -> None:
        """A closure has run once more, which is no part of the next window."""
        self.buffers.accept(self.buffers.in_use())
        self.evidence.window_ends(None)

    def overflowed(self, optimizer: Optimizer, scaler: Any) -> None:
        """The scaler keeps this window from the optimizer. That is routine, unless no lower scale could help."""
        account = self._account_of(optimizer)
        parameters = parameters_of(optimizer)
        own = self.evidence.bad_loss()
        peers = self._peers_of(parameters)
        # Ranks that cannot ask each other must go by what they all see, or one would hold its schedule alone.
        loss = self._meet(peers, own) if peers else own if rank_and_count()[1] == 1 else None
        if loss is not None:
            return self._skip(optimizer, account, _of_loss(account, loss), scaler)
        if not account.may_back_off:
            cause = Cause("a gradient", "its gradient is not finite at a much lower scale too", (account.index,))
            return self._skip(optimizer, account, cause, scaler)
        if own is not None:
            self.buffers.put_back()
        account.back_off()
        self.log.backoffs += account is self._first
        self._end_window(account, None)

    def _account_of(self, optimizer: Optimizer) -> Account:
        account = self.accounts.open(optimizer)
        if self._first is None:
            self._first = account
        elif account is not self._first and all(each() is not optimizer for each in self._first.partners):
            self._first.partners.append(weakref.ref(optimizer))
        rates, account.rates = account.rates, None
        if rates is not None and rates != _rates_of(optimizer):
            self.log.say_once("the learning rate is not held on a skip: no scheduler's plain `step()` sets it")
        return account

    def _follow_first(self, optimizer: Optimizer, account: Account) -> bool:
        if is_skipped := self._judged.pop(id(optimizer)):
            account.skip()
            self.hidden.hide(parameters_of(optimizer))
        else:
            self._apply(account, None)
        return is_skipped

    def _first_norm(self, optimizer: Optimizer, scaler: Any, parameters: list[torch.Tensor]) -> float:
        """As it was before any clipping, and without the loss scale that the step has yet to take out."""
        scale: Any = scaler.get_scale() if isinstance(scaler, LossScale) else getattr(optimizer, "grad_scale", None)
        gradients = {id(parameter.grad) for parameter in parameters} if self._clips else set()
        clips = [clipped for identity, clipped in self._clips if identity in gradients]
        if self._shards.holders_of(parameters):
            norm, before = self._shards.norms(parameters, clips)
            return (max(norm, before) if math.isfinite(norm) else norm) / (1 if scale is None else float(scale))
        norm, *values = norm_beside(parameters, clips if scale is None else [*clips, scale])
        before = math.hypot(*values[: len(clips)])
        return (max(norm, before) if math.isfinite(norm) else norm) / math.prod(values[len(clips) :])

    def _spike(self, account: Account, parameters: list[torch.Tensor], norm: float) -> Cause | None:
        usual, factor = account.usual_norm, self.settings.spike_factor
        if not usual or factor is None or norm <= factor * usual:
            return None
        reduced, _ = self._ranks.reduced_among(parameters)
        if reduced and any(id(each) not in reduced and each.grad is not None for each in parameters):
            self.log.say_once("no spike is skipped: an optimizer holds both DDP's parameters and others")
            return None
        if peers := self._peers_of(parameters):
            self._meet(peers, None)
        text = f"its gradient's norm is {norm:.4g}, or {norm / usual:.3g} times the usual one"
        return Cause("a spike", text, (account.index, "spike"), spike_limit=factor * usual)

    def _nonfinite(self, account: Account, parameters: list[torch.Tensor]) -> Cause | None:
        reduced, _ = self._ranks.reduced_among(parameters)
        shared = [each for each in parameters if id(each) in reduced] or parameters
        if reduced and math.isfinite(norm_of(shared)):
            # The other ranks see nothing wrong, and step.
            self.hidden.hide(each for each in parameters if id(each) not in reduced)
            rank = rank_and_count()[0]
            self.log.say(
                f"window {account.windows} on rank {rank}: skipped for the parameters that DDP does not reduce"
            )
            return None
        own, peers = self.evidence.bad_loss(), self._peers_of(parameters)
        if loss := self._meet(peers, own) if peers else own:
            return _of_loss(account, loss)
        if self._shards.holders_of(parameters):  # Each rank sees other places, and all must name the same cause.
            return Cause("a gradient", "a shard of its gradient is not finite", (account.index, "shard"))
        places = spoiled_among(shared)
        text = (
            f"{len(places)} of its {len(shared)} gradients are not finite"
            if places
            else "its gradient's norm overflows"
        )
        return Cause("a gradient", text, (account.index, *places[-1:]) if places else None)

    def _peers_of(self, parameters: list[torch.Tensor]) -> list[int]:
        """The ranks that are sure to have this gradient too."""
        if holders := self._shards.holders_of(parameters):
            return list(holders)
        return [] if self._ranks.may_be_uneven else self._ranks.reduced_among(parameters)[1]

    def _meet(self, peers: list[int], own: BadLoss | None) -> BadLoss | None:
        news = self._ranks.meet(peers, own)
        return None if news is None else BadLoss(*news)

    def _apply(self, account: Account, norm: float | None) -> None:
        account.apply(norm)
        models = self.buffers.in_use()
        if len(self.accounts.optimizers()) > 1:  # A generator's forward pass may be older than its critic's step.
            models = [model for model in models if self.accounts.holder_of(model) in (account, None)]
        self.buffers.accept(models)
        self._end_window(account, norm)

    def _skip(self, optimizer: Optimizer, account: Account, cause: Cause, scaler: Any) -> None:
        window, (rank, ranks) = account.windows, rank_and_count()
        account.skip()
        account.rates = _rates_of(optimizer)
        self.buffers.put_back()
        if account is self._first or not self._first or not self._first.is_skipped:
            self.log.skips[cause.kind] += 1
            line = f"skipped window {window} on rank {rank}: {cause.text}"
            if cause.key is not None:
                scale = 1.0 if scaler is None else float(scaler.get_scale())
                line += "; " + self.evidence.capsule(cause, window, scale, self.accounts.optimizers())
            peers = self._peers_of(parameters_of(optimizer)) if ranks > 1 else []
            if not peers or rank == (cause.loss.rank if cause.loss else peers[0]):
                self.log.say(line)
        self._end_window(account, None)
        if account.is_out_of_patience:
            how = "in a row" if self.settings.resets else "in all"
            raise OutOfPatience(
                f"misstep: stopped at window {window}, since {account.count} skips {how} are more than the patience "
                f"of {self.settings.limit}. In the last, {cause.text}."
            )

    def _end_window(self, account: Account, norm: float | None) -> None:
        if account is self._first:
            self.log.window_ended()
        self.evidence.window_ends(norm)


def _of_loss(account: Account, loss: BadLoss) -> Cause:
    return Cause("a loss", f"the loss of batch {loss.batch} is {loss.value}", (account.index, loss.value), loss)


def _rates_of(optimizer: Optimizer) -> list[Any]:
    """To read one that is a tensor would be to wait for the device."""
    return [rate for group in optimizer.param_groups if isinstance(rate := group.get("lr"), float)]
