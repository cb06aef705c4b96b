"""Run chains until they converge or exceed a length limit, and collect evenly spaced draws.

A *snapshot* is the state of one chain after one sweep. In distributed training, only the *root*
process stores snapshots.
"""

from collections.abc import Callable
from typing import NamedTuple

import msgspec
import numpy as np

from bayesctr_trainer.gibbs.chain import REBUILD_INTERVAL_SWEEPS, Chain
from bayesctr_trainer.gibbs.checkpoints import Checkpoints
from bayesctr_trainer.gibbs.diagnostics import ChainDiagnostics, compute_split_r_hat
from bayesctr_trainer.gibbs.draws import Draw
from bayesctr_trainer.gibbs.snapshots import Hyperparameters, Snapshot

INITIAL_SWEEP_COUNT = 200
"""Sweeps per chain before the first convergence check, or twice the draw count if that is larger.

It does not apply if `SamplingSchedule.sweep_count` is set.
"""

_DEFAULT_MAX_LENGTH_MULTIPLIER = 4
"""By default, a chain stops doubling once it has this multiple of `INITIAL_SWEEP_COUNT` sweeps."""
_WARMUP_DIVISOR = 3
"""The initial warm-up is `sweep_count // _WARMUP_DIVISOR` sweeps.

After each doubling, the warm-up is the first half of the sweeps.
"""

# Costs are in units of the time that a sweep spends on one field of one row at rank 8.
_COST_BUDGET = 4e9
"""Maximum total cost of the initial sweeps of all chains. At least one chain always runs."""
_COST_PER_LEVEL = 16
"""The cost of sampling one level's parameters."""
_COST_PER_BLOCK = 20_000
"""The overhead of the Python code that runs once for each block."""


class SamplingSchedule(NamedTuple):
    """The limits within which `run_chains` chooses the number and the length of the chains.

    Attributes:
        sweep_count: If set, one chain runs exactly this many sweeps. If None, the chain count and
            the sweep count are chosen automatically.
        draw_count: Number of draws to collect. It is reduced to the number of sweeps after the
            warm-up if that is smaller.
        level_count: Number of levels in the model on the root process, and 0 on the others.
        max_chain_count: Largest number of chains.
        max_sweep_count: Length at which a chain that has not converged stops doubling. None means
            4 * `INITIAL_SWEEP_COUNT`.
    """

    sweep_count: int | None
    draw_count: int
    level_count: int
    max_chain_count: int = 4
    max_sweep_count: int | None = None

    def estimate_snapshot_bytes(self, rank: int) -> int:
        """Estimate the size of the snapshots: the draws, and an old and a new checkpoint.

        The estimate assumes one chain. Each additional chain adds up to two snapshots.

        Args:
            rank: Number of factors per level.

        Returns:
            The size in bytes.
        """
        snapshot_bytes = self.level_count * (1 + rank) * np.dtype(np.float32).itemsize
        return (self.draw_count + 2) * snapshot_bytes


class SamplingRun(NamedTuple):
    """The result of `run_chains`.

    Attributes:
        draws: The draws of all chains on the root process, and none on the others.
        loss_trace: The training loss of each sweep, warm-up included, averaged over the chains.
        diagnostics: The number of chains and their convergence.
    """

    draws: list[Draw]
    loss_trace: list[float]
    diagnostics: ChainDiagnostics


def run_chains(
    create_chain: Callable[[int], Chain],
    schedule: SamplingSchedule,
    checkpoints: Checkpoints,
    progress: Callable[[int, int], None],
) -> SamplingRun:
    """Sample the posterior, resuming from a checkpoint if there is one.

    The posterior of a factorization machine has many modes, and a chain stays near one of them. So
    several chains run if `_COST_BUDGET` allows, and the draws are taken from them round-robin. The
    first third of the sweeps is the warm-up. Until the loss converges or the length limit is
    reached, the chains double in length, and all earlier sweeps become the warm-up. If
    `schedule.sweep_count` is set, there is one chain, and it does not double.

    All processes must call this together.

    Args:
        create_chain: Returns a new chain, given its index.
        schedule: Limits on the numbers of chains, sweeps and draws.
        checkpoints: The checkpoint store. On the root process, the caller must first call
            `checkpoints.open_job`. Other processes do not write to it.
        progress: Called after each sweep with the completed and the planned number of sweeps.

    Returns:
        The draws and the diagnostics.
    """
    sweep_count = schedule.sweep_count or max(INITIAL_SWEEP_COUNT, 2 * schedule.draw_count)
    max_sweep_count = (
        schedule.max_sweep_count or _DEFAULT_MAX_LENGTH_MULTIPLIER * INITIAL_SWEEP_COUNT
    )
    warmup_sweep_count = sweep_count // _WARMUP_DIVISOR
    draw_count = min(schedule.draw_count, sweep_count - warmup_sweep_count)

    chains = [create_chain(0)]
    if not schedule.sweep_count:
        budget_chain_count = int(_COST_BUDGET / (_estimate_sweep_cost(chains[0]) * sweep_count))
        chain_count = min(budget_chain_count, schedule.max_chain_count, draw_count)
        chains += [create_chain(chain_index) for chain_index in range(1, chain_count)]
    losses = _restore_chains(chains, checkpoints)

    while True:
        sweep_numbers_by_draw_name = _schedule_draws(
            len(chains), draw_count, warmup_sweep_count, sweep_count
        )
        for sweep_number in range(len(losses) + 1, sweep_count + 1):
            losses.append(float(np.mean([chain.run_sweep() for chain in chains])))
            # The names of the draws up to and including this sweep.
            draw_names = [
                name
                for name, draw_sweep_number in sweep_numbers_by_draw_name.items()
                if draw_sweep_number <= sweep_number
            ]
            _save_snapshots(chains, checkpoints, schedule.level_count, losses, draw_names)
            progress(sweep_number, sweep_count)
        # A resumed run can have more than sweep_count losses, if it had already doubled.
        r_hat = compute_split_r_hat(np.array(losses[warmup_sweep_count:sweep_count]))
        diagnostics = ChainDiagnostics(len(chains), warmup_sweep_count, r_hat)
        if schedule.sweep_count or diagnostics.has_converged or sweep_count >= max_sweep_count:
            break
        warmup_sweep_count = sweep_count
        sweep_count *= 2

    draws = []
    if chains[0].communicator.is_root:
        draws = [checkpoints.snapshots.get_draw(name) for name in sweep_numbers_by_draw_name]
    return SamplingRun(draws, losses[:sweep_count], diagnostics)


def _format_snapshot_name(chain_index: int, sweep_number: int) -> str:
    return f"chain-{chain_index}-sweep-{sweep_number}"


def _schedule_draws(
    chain_count: int, draw_count: int, warmup_sweep_count: int, sweep_count: int
) -> dict[str, int]:
    """Map each draw's snapshot name to its sweep number, from the last sweep backward."""
    sweep_numbers = np.linspace(sweep_count, warmup_sweep_count + 1, draw_count).round().astype(int)
    return {
        _format_snapshot_name(draw_index % chain_count, sweep_number): sweep_number
        for draw_index, sweep_number in enumerate(sweep_numbers)
    }


def _save_snapshots(
    chains: list[Chain],
    checkpoints: Checkpoints,
    level_count: int,
    losses: list[float],
    draw_names: list[str],
) -> None:
    """Store each chain's current snapshot if its name is in `draw_names`.

    If a checkpoint is due, store the current snapshots of all chains, and make the checkpoint.
    """
    communicator = chains[0].communicator
    sweep_number = len(losses)
    is_checkpoint_due = False
    if sweep_number % REBUILD_INTERVAL_SWEEPS == 0:
        # Creating a snapshot involves all processes, so they all use the root's decision.
        (is_checkpoint_due,) = communicator.broadcast(np.array([checkpoints.is_due()]))
    latest_names = [
        _format_snapshot_name(chain_index, sweep_number) for chain_index in range(len(chains))
    ]
    snapshots = {
        name: chain.create_snapshot(level_count)
        for name, chain in zip(latest_names, chains, strict=True)
        if is_checkpoint_due or name in draw_names
    }
    if communicator.is_root:
        for name, snapshot in snapshots.items():
            checkpoints.snapshots.add_snapshot(name, snapshot)
        if is_checkpoint_due:
            checkpoints.save_progress(losses, {*draw_names, *latest_names})


def _restore_chains(chains: list[Chain], checkpoints: Checkpoints) -> list[float]:
    """Restore `chains` from the root's checkpoint, if any, and return the losses of its sweeps."""
    communicator = chains[0].communicator
    losses: list[float] = communicator.broadcast(np.array(checkpoints.losses, np.float64)).tolist()
    if not losses:
        return losses
    for chain_index, chain in enumerate(chains):
        if communicator.is_root:
            name = _format_snapshot_name(chain_index, len(losses))
            hyperparameters, parameters = checkpoints.snapshots.load_snapshot(name)
            hyperparameters_json = msgspec.json.encode(hyperparameters)
        else:
            parameters = np.empty((0, len(chain.layout.parameter_columns)), np.float32)
            hyperparameters_json = b""
        hyperparameters_json = communicator.broadcast(
            np.frombuffer(hyperparameters_json, np.uint8)
        ).tobytes()
        hyperparameters = msgspec.json.decode(hyperparameters_json, type=Hyperparameters)
        chain.restore_snapshot(Snapshot(hyperparameters, parameters), len(losses))
    return losses


def _estimate_sweep_cost(chain: Chain) -> int:
    """Estimate the cost of one sweep on all processes, in the units of `_COST_BUDGET`."""
    blocks = [state.block for state in chain.block_states]
    (entry_count,) = chain.communicator.all_reduce_sum(
        sum(len(block.level_indices) for block in blocks)
    )
    level_count = sum(block.total_level_count for block in blocks)
    cost = int(entry_count) + _COST_PER_LEVEL * level_count + _COST_PER_BLOCK * len(blocks)
    # The cost is quadratic in the number of SIMD vectors that a level's factors occupy.
    return cost * max(1, len(chain.layout.factor_vectors)) ** 2
