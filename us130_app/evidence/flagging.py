"""What a model of a yes-or-no outcome catches when it flags the rows at highest risk."""

import numpy as np

from aggregators.kernels.devices import Array

GROUP_FIGURES = ("recall", "false_positive_rate", "mean_probability", "event_rate", "auroc")


def _in_top(probabilities: Array, share: float) -> Array:
    """For each row, whether it is in the top `share` by risk. Rows that tie at the edge each count in part."""
    _, level, tied = np.unique(-probabilities, return_inverse=True, return_counts=True)
    places_left = np.ceil(share * len(probabilities)) - (tied.cumsum() - tied)
    parts: Array = (places_left / tied).clip(0, 1)[level]
    return parts


def resampled(
    models: list[Array], labels: Array, comparable: list[list[Array]], draws: Array
) -> list[dict[str, Array]]:
    """For each model's probabilities, its figures under each line of `draws`.

    `comparable` has, for each feature, the rows of each of its groups.
    """
    events = labels == 1
    weights = draws[:, events].astype(float)
    members = [np.array(groups)[:, events] for groups in comparable]
    all_events, groups_events = np.maximum(weights.sum(axis=1), 1), [np.maximum(one @ weights.T, 1) for one in members]

    def figures(probabilities: Array) -> dict[str, Array]:
        top_tenth, top_fifth = (_in_top(probabilities, share)[events] for share in (0.1, 0.2))
        # At the same workload for every model: one that flags nearly everyone would look fair at its own threshold.
        recalls = [(one * top_fifth) @ weights.T / total for one, total in zip(members, groups_events, strict=True)]
        gap = np.mean([np.ptp(one, axis=0) for one in recalls], axis=0) if recalls else np.full(len(draws), np.nan)
        return {
            "caught_top_10": weights @ top_tenth / all_events,
            "caught_top_20": weights @ top_fifth / all_events,
            "recall_gap": gap,
        }

    return [figures(probabilities) for probabilities in models]
