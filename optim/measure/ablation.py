"""`ablate`: what each switch is worth on someone else's model."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import replace
from datetime import date
from typing import Any

import torch

from optim import hardware
from optim.accelerator import Accelerator, Use, pipelines
from optim.accelerator.calls import NOT_YET
from optim.accelerator.trial import Trial, attempt
from optim.aot.store import Store
from optim.measure import verdicts
from optim.measure.budget import MAX_SECONDS, Budget
from optim.measure.fidelity import Fidelity
from optim.measure.report import Ablation, Context, fidelity_cost
from optim.measure.rounds import Timing, account, component_notes, rounds, summarise, versions
from optim.measure.tally import Tally
from optim.options import Options

WARM_UPS = 6
"""The most untimed runs of an arm. They end once one has had nothing to wait for."""


def ablate(
    model: Any,
    run: Callable[[Any], Any],
    use: Use = "all",
    *,
    budget: float = 60.0,
    exhaustive: bool = False,
    seed: int = 0,
    store: Store | None = None,
) -> Ablation:
    """Time `run(m)`, and compare what it returns, for forms `m` of a model or a pipeline under the switches in `use`.

        report = optim.ablate(model, lambda m: m.generate(**inputs), use="fp8,fusion,steady_graph")
        print(report, report.snippet)

    The forms are all off, each switch alone, each left out, and all on; or every subset if `exhaustive`.
    Each runs at least six times, and more while `budget` seconds last. Compiling is outside the budget.
    """
    everything = replace(use if isinstance(use, Options) else Options.parse(use), predictor_graph=False)
    if not everything.names:
        raise ValueError("An ablation needs at least one of aoti, fp8, int8, fusion and steady_graph.")
    if not 0 < budget <= MAX_SECONDS:
        raise ValueError(f"The budget must be above 0 and at most {MAX_SECONDS:g} seconds, not {budget}.")
    accelerator = Accelerator(model, store)
    forms = {options: accelerator.under(options) for options in verdicts.ablation_arms(everything, exhaustive)}
    study = _Study(run, seed, Budget(budget), next(pipelines.main(model).parameters(), torch.empty(0)))
    fidelities = study.check(list(forms.values()))
    timings: list[list[Timing]] = [[] for _ in forms]
    for order in rounds(len(forms), study.budget):
        for index in order:
            timings[index].append(study.time(list(forms.values())[index]))
    arms = {
        options: summarise(options, runs, timings[0], fidelity, study.outcome(options, runs[-1].tally))
        for options, runs, fidelity in zip(forms, timings, fidelities, strict=True)
    }
    study.budget.notes += component_notes(timings[list(forms).index(everything)][-1].tally)
    return verdicts.judge(study.context(model, len(timings[0])), arms, everything, None)


class _Study:
    def __init__(self, run: Callable[[Any], Any], seed: int, budget: Budget, like: torch.Tensor) -> None:
        self.run, self.seed, self.budget, self.device, self.dtype = run, seed, budget, like.device, like.dtype
        self.tokens = 0
        """How many steps of `generate` the all-off run takes."""

    def check(self, forms: list[Any]) -> list[Fidelity]:
        """Warm each form up, and then compare it with the first. So it is the graphs and packages that are judged."""
        self.tokens = self._attempt(forms[0])[0].tokens
        reference, found = self._attempt(forms[0], Trial())[0], list[Fidelity]()
        for form in forms:
            for _ in range(WARM_UPS if found else 0):
                counted = self._attempt(form)[1]
                if not any(NOT_YET in each.skipped.values() for each in (counted, *counted.components.values())):
                    break
            found.append(self._attempt(form, reference)[0].fidelity(reference))
        if max(found[0].kl or 0, found[0].latent_error or 0) > 1e-6 or not found[0].acceptable:
            self._note(f"With all off, two runs from one seed differ too ({fidelity_cost(found[0])}).")
        return found

    def time(self, form: Any, again: bool = True) -> Timing:
        on_gpu = self.device.type == "cuda"
        if on_gpu:
            torch.cuda.synchronize()
            torch.cuda.reset_peak_memory_stats()
        began = time.perf_counter()
        trial, counted = self._attempt(form)
        if on_gpu:
            torch.cuda.synchronize()
        ms = (time.perf_counter() - began) * 1e3
        # A graph of generate's step is captured in every call, and so is part of its cost.
        if again and any(cost.kind != "capture" or not trial.tokens for cost in counted.paid):
            return self.time(form, again=False)
        steps, peak = self.tokens or 1, None
        if trial.tokens != self.tokens:
            self._note("The arms' replies differ in length, so their times are scaled to that of all-off's.")
            ms *= steps / max(1, trial.tokens)
        if on_gpu:  # what this form would need alone
            weights = (weight for part in pipelines.components(form).values() for weight in part.parameters())
            held = sum(weight.nbytes for weight in weights if weight.is_cuda) + sum(c.gpu_bytes for c in counted.used)
            peak = round((held + torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()) / 1e6, 1)
        return Timing(ms, steps, ms, [ms / steps], [(ms, steps)], counted, peak)

    def outcome(self, options: Options, counted: Tally) -> tuple[list[str], dict[str, str]]:
        """A switch that fits only a part of someone's model is still worth what it gains there."""
        if counted.counts["decoder"]:
            self._note("Any switch moves generate onto our decoder, so “added alone” includes that decoder's gain.")
        for name in set(counted.skipped) - set(options.names):
            self._note(f"Ran without {name}: {counted.skipped[name]}.")
        for name in options.names:
            if counted.counts[name] and name in counted.skipped:
                self._note(f"{name} ran only in part: {counted.skipped[name]}.")
        wholly = {name: reason for name, reason in counted.skipped.items() if not counted.counts[name]}
        return account(options, Tally(counted.counts, wholly), {})

    def context(self, model: Any, rounds_done: int) -> Context:
        return Context(
            workload="model",
            model=type(model).__name__,
            weights="given",
            device=hardware.device_name(self.device),
            dtype=str(self.dtype).removeprefix("torch."),
            seed=self.seed,
            date=date.today().isoformat(),
            versions=versions(),
            step_name="token" if self.tokens else "call",
            step_seconds=None,
            steps=self.tokens or 1,
            rounds=rounds_done,
            budget_seconds=self.budget.seconds,
            used_seconds=round(self.budget.used, 2),
            notes=self.budget.summary(),
        )

    def _attempt(self, form: Any, forcing: Trial | None = None) -> tuple[Trial, Tally]:
        with Tally().active() as counted:
            trial = attempt(form, self.run, self.seed, forcing)
        self.budget.excuse(counted)
        return trial, counted

    def _note(self, note: str) -> None:
        if note not in self.budget.notes:
            self.budget.notes.append(note)
