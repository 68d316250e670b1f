"""Compare evowire with its peers at each size cap, and plot their fronts."""

import pandas as pd
from matplotlib.ticker import LogLocator
from scipy import stats

from experiments.bench import fronts
from experiments.bench.fronts import BASELINE_METHODS, EVOWIRE_METHOD, PEER_METHODS
from experiments.bench.tasks import CLASSIFICATION_DATASETS, REGRESSION_DATASETS, SIZE_CAPS
from experiments.output import (
    RESULTS_DIRECTORY,
    create_figure,
    format_markdown_table,
    save_figure,
    save_page,
)

ALL_DATASETS = (*REGRESSION_DATASETS, *CLASSIFICATION_DATASETS)
# The (synapses, RMSE) of tuned MC dropout on the same five splits
# (github.com/yaringal/DropoutUncertaintyExps).
MC_DROPOUT_RESULTS = {
    "yacht": (401, 0.628),
    "energy": (501, 0.503),
    "concrete": (501, 4.794),
    "wine-quality-red": (651, 0.617),
    "kin8nm": (501, 0.0791),
    "power-plant": (301, 4.045),
    "naval": (901, 0.00084),
}
WIN_FLAG_COLUMNS = ["is_lower", "matches_at_half_size"]


def compare_at_size_cap(errors, size_cap):
    """Return a table row of mean errors at `size_cap`, with a paired t-test against the best peer.

    `errors` has a row per split and a column per (method, cap). A peer is compared on the splits
    where it found a model, and is omitted unless those are more than half of the splits.
    """
    evowire_errors = errors[EVOWIRE_METHOD, str(size_cap)]
    half_size_errors = errors[EVOWIRE_METHOD, str(size_cap // 2)]
    row = {EVOWIRE_METHOD: evowire_errors.mean(), "at half the cap": half_size_errors.mean()}
    error_ratios = {}
    for peer in PEER_METHODS:
        if (peer, str(size_cap)) not in errors:
            continue
        peer_errors = errors[peer, str(size_cap)].dropna()
        if 2 * len(peer_errors) <= len(evowire_errors):
            continue
        paired_mean = evowire_errors[peer_errors.index].mean()
        error_ratios[peer] = peer_errors.mean() / paired_mean
        row[peer] = f"{peer_errors.mean():.3g}"
        if len(peer_errors) < len(evowire_errors):
            row[peer] += f" ({len(peer_errors)} splits; evowire {paired_mean:.3g})"
    best_peer = min(error_ratios, key=lambda peer: error_ratios[peer])
    best_peer_errors = errors[best_peer, str(size_cap)]
    differences = (best_peer_errors - evowire_errors).dropna()
    t_statistic = differences.mean() / differences.sem()
    critical_value = stats.t.ppf(0.975, len(differences) - 1)
    if t_statistic > critical_value:
        verdict = "win"
    elif t_statistic < -critical_value:
        verdict = "loss"
    else:
        verdict = "tie"
    return row | {
        "best peer": best_peer,
        "t": round(t_statistic, 1),
        "verdict": verdict,
        "is_lower": differences.mean() > 0,
        "matches_at_half_size": (best_peer_errors - half_size_errors).mean() >= 0,
    }


def build_comparison_table(results, dataset_names):
    """Return a table with one row per dataset and size cap."""
    rows = []
    for dataset_name in dataset_names:
        dataset_results = results[results["set"] == dataset_name]
        errors = dataset_results.pivot_table("error", "split", ["method", "cap"])
        for size_cap in SIZE_CAPS:
            row = compare_at_size_cap(errors, size_cap)
            rows.append({"set": dataset_name, "cap": size_cap} | row)
    table = pd.DataFrame(rows)
    trailing_columns = ["best peer", "t", "verdict", *WIN_FLAG_COLUMNS]
    return table[[*table.columns.drop(trailing_columns), *trailing_columns]]


def summarize_verdicts(table):
    verdict_counts = table["verdict"].value_counts()
    return (
        f"Of {len(table)} cells, evowire's error is below the best peer's in "
        f"**{table['is_lower'].sum()}**, and no higher at half the size in "
        f"**{table['matches_at_half_size'].sum()}**. By Student's t on the paired splits, at 95%: "
        f"{verdict_counts.get('win', 0)} wins, {verdict_counts.get('tie', 0)} ties, "
        f"{verdict_counts.get('loss', 0)} losses."
    )


def is_single_split(method):
    return fronts.METHOD_SPECS[method].regression_split_count == 1


def build_first_split_table(results):
    methods = [EVOWIRE_METHOD, *filter(is_single_split, PEER_METHODS)]
    cap_labels = list(map(str, SIZE_CAPS))
    selected_results = results[
        (results["split"] == 0)
        & results["method"].isin(methods)
        & results["set"].isin(REGRESSION_DATASETS)
        & results["cap"].isin(cap_labels)
    ]
    table = selected_results.pivot_table("error", ["set", "method"], "cap", sort=False)[cap_labels]
    return table.sort_index(level=0, sort_remaining=False).reset_index()


def select_numeric_caps(errors, max_size_cap):
    """Return {size cap: error} for the keys of `errors` that are numbers up to `max_size_cap`."""
    return {
        int(cap_label): error
        for cap_label, error in errors.items()
        if cap_label.isdigit() and int(cap_label) <= max_size_cap
    }


def build_baseline_table(results):
    mean_errors = results.groupby(["set", "method", "cap"])["error"].mean()
    rows = []
    for dataset_name in ALL_DATASETS:
        evowire_errors = mean_errors[dataset_name, EVOWIRE_METHOD]
        row = {"set": dataset_name, "evowire, recommended": evowire_errors["recommended"]}
        row |= {method: mean_errors[dataset_name, method, "any"] for method in BASELINE_METHODS}
        if dataset_name in MC_DROPOUT_RESULTS:
            dropout_size, dropout_error = MC_DROPOUT_RESULTS[dataset_name]
            errors_by_cap = select_numeric_caps(evowire_errors, dropout_size // 2)
            matching_caps = [cap for cap, error in errors_by_cap.items() if error <= dropout_error]
            size_cap = min(matching_caps) if matching_caps else max(errors_by_cap)
            verdict = "yes" if matching_caps else "no"
            row["MC dropout"] = f"{dropout_error} with {dropout_size}"
            row["evowire matches it"] = f"{verdict}: {errors_by_cap[size_cap]:.3g} with {size_cap}"
        rows.append(row)
    return pd.DataFrame(rows)


def plot_dataset_fronts(ax, dataset_name, mean_errors):
    """Plot `mean_errors`, a Series indexed by (method, cap), against the size cap."""
    for method_index, method in enumerate((EVOWIRE_METHOD, *PEER_METHODS)):
        if method not in mean_errors:
            continue
        points = sorted(select_numeric_caps(mean_errors[method], 250).items())
        ax.plot(
            *zip(*points, strict=True),
            ".-",
            color=f"C{method_index}",
            label=f"{method} (one split)" if is_single_split(method) else method,
            lw=3 if method == EVOWIRE_METHOD else 1.2,
            alpha=0.45 if is_single_split(method) else 1,
            zorder=9 - method_index,
        )
    for method in BASELINE_METHODS:
        line_style = ":" if method == "linear" else "--"
        ax.axhline(mean_errors[method, "any"], color="k", ls=line_style, lw=1, label=method)
    use_log_scale = ax.dataLim.ymax > 8 * ax.dataLim.ymin
    ax.set(
        title=dataset_name,
        xscale="log",
        yscale="log" if use_log_scale else "linear",
        xlabel="size cap (synapses)",
        ylabel="RMSE" if dataset_name in REGRESSION_DATASETS else "log loss",
    )
    ax.set_xticks([12, *SIZE_CAPS], map(str, [12, *SIZE_CAPS]))
    ax.set_xticks([], minor=True)
    if use_log_scale:
        ax.yaxis.set_major_locator(LogLocator(subs=(1, 3)))
        ax.yaxis.set(major_formatter="{x:g}", minor_formatter="")


def plot_fronts(results):
    figure = create_figure(16, 7)
    for ax, dataset_name in zip(figure.subplots(2, 5).flat, ALL_DATASETS, strict=True):
        dataset_results = results[results["set"] == dataset_name]
        mean_errors = dataset_results.groupby(["method", "cap"])["error"].mean()
        plot_dataset_fronts(ax, dataset_name, mean_errors)
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=8)
    save_figure("comparison", figure)


def main(arguments):
    if arguments.quick:
        results = fronts.run_methods(
            arguments.data,
            (EVOWIRE_METHOD, "pruning"),
            budget_seconds=5.0,
            use_inner_split=True,
            max_splits=2,
        )
        table = build_comparison_table(results, ALL_DATASETS)
        print(format_markdown_table(table), summarize_verdicts(table), sep="\n")
        return
    results = fronts.run_methods(arguments.data)
    results.to_csv(RESULTS_DIRECTORY / "comparison.csv", index=False, float_format="%.5g")
    regression_table = build_comparison_table(results, REGRESSION_DATASETS)
    classification_table = build_comparison_table(results, CLASSIFICATION_DATASETS)
    max_seconds = results.groupby("method", sort=False)["seconds"].max().round(1)
    seconds_text = ", ".join(f"{method} {seconds}" for method, seconds in max_seconds.items())
    save_page(
        "comparison",
        "evowire against its peers",
        f"Holdout error, averaged over the splits. 30 CPU seconds of an {fronts.get_cpu_name()} "
        "for each method and split.",
        "## Regression (RMSE, 5 splits)",
        summarize_verdicts(regression_table),
        regression_table.drop(columns=WIN_FLAG_COLUMNS),
        "## Classification (log loss, 3 splits)",
        summarize_verdicts(classification_table),
        classification_table.drop(columns=WIN_FLAG_COLUMNS),
        "## The peers that ran on the first split alone",
        build_first_split_table(results),
        "## Models of any size",
        "MC dropout's figures are published ones, as error with synapses. To match it, evowire may "
        "use half as many.",
        build_baseline_table(results),
        f"Maximum CPU seconds, refit included: {seconds_text}.",
    )
    plot_fronts(results)
