"""Simulate ad impressions and auctions whose true click probabilities are known."""

from collections.abc import Iterator

import numpy as np
import polars as pl

from bayesctr_common.array_types import Float64Array, Int64Array
from bayesctr_featurestore.spec_inference.column_types import TRUE_CTR_COLUMN

LABEL_COLUMN = "click"
AD_FIELDS = ("ad", "advertiser")
"""The fields that describe a candidate. All other fields describe the context."""
AD_COUNT = 600
AD_NUMBER = pl.col("ad").str.strip_prefix("ad-").cast(pl.Int64)
"""Polars expression for an ad's number, from 1 to `AD_COUNT`. The ad "ad-7" has the number 7."""

_LEVEL_NAMES = {
    "site": [f"site-{number}" for number in range(1, 3001)],
    "country": [f"country-{number}" for number in range(1, 41)],
    "device": ["phone", "desktop", "tablet", "tv"],
    "position": ["top", "middle", "bottom", "side", "overlay"],
    "segment": [f"segment-{number}" for number in range(1, 61)],
    "ad": [f"ad-{number}" for number in range(1, AD_COUNT + 1)],
    "advertiser": [f"advertiser-{number}" for number in range(1, 51)],
}
"""The name of each level (value) of each categorical field, most frequent first.

The advertisers are not ordered by frequency, because each ad is assigned a random advertiser.
"""

_ZIPF_EXPONENT = 1.1
_LOG_FLOOR_PRICE_STANDARD_DEVIATION = 0.7

# Parameters of the true model, which determines each row's click probability.
_WEIGHT_STANDARD_DEVIATION = 0.3
_FACTOR_STANDARD_DEVIATIONS = {"site": 0.35, "segment": 0.35, "device": 0.35, "ad": 0.5}
_FACTOR_RANK = 3
_FLOOR_PRICE_WEIGHT = 0.2

# Parameters of the search for the bias that gives the requested click rate.
_CALIBRATION_ROW_COUNT = 200_000
_CALIBRATION_ITERATION_COUNT = 50

_BATCH_ROW_COUNT = 250_000

# Second item of a generator's seed, so that the true model and the rows use independent streams.
_MODEL_STREAM = 0
_ROW_STREAM = 1

type _Features = dict[str, np.ndarray]
"""The floor price of each row, and its level index in each categorical field."""


class AdSimulator:
    """Generates click logs from a random factorization machine.

    The frequencies of each field's levels follow Zipf's law, except that each ad determines its
    advertiser. The floor price is log-normal. A row's logit is the sum of a bias, the weight of
    each of its levels, a multiple of log(1 + floor price), and the dot products of the ad's factors
    with those of the site, the segment and the device.

    Args:
        click_rate: Target for the mean click probability of the impressions.
        seed: Seed for the true model's parameters.
    """

    def __init__(self, click_rate: float, seed: int = 0) -> None:
        rng = np.random.default_rng([seed, _MODEL_STREAM])
        self._weights = {
            field_name: rng.normal(0, _WEIGHT_STANDARD_DEVIATION, len(level_names))
            for field_name, level_names in _LEVEL_NAMES.items()
        }
        self._factors = {
            field_name: rng.normal(
                0, standard_deviation, (len(_LEVEL_NAMES[field_name]), _FACTOR_RANK)
            )
            for field_name, standard_deviation in _FACTOR_STANDARD_DEVIATIONS.items()
        }
        self._advertiser_index_by_ad = rng.integers(len(_LEVEL_NAMES["advertiser"]), size=AD_COUNT)

        # Find the bias that gives `click_rate`, by fixed-point iteration.
        self._bias = 0.0
        logits = self._compute_logits(self._sample_features(rng, _CALIBRATION_ROW_COUNT))
        for _ in range(_CALIBRATION_ITERATION_COUNT):
            mean_probability = np.mean(1 / (1 + np.exp(-logits - self._bias)))
            self._bias += np.log(click_rate / mean_probability)

    def simulate_impressions(self, rng: np.random.Generator, row_count: int) -> pl.DataFrame:
        """Simulate independent impressions.

        Args:
            rng: Generator for the features and the clicks.
            row_count: Number of impressions.

        Returns:
            A click log with the label, the features and the true click probability.
        """
        return self._simulate_clicks(rng, self._sample_features(rng, row_count))

    def simulate_auctions(
        self,
        rng: np.random.Generator,
        ad_numbers: np.ndarray,
        use_modal_context: bool = False,
    ) -> pl.DataFrame:
        """Simulate auctions, with a click or non-click for every candidate as if it were displayed.

        Args:
            rng: Generator for the contexts and the clicks.
            ad_numbers: The candidates' ad numbers, from 1 to `AD_COUNT`, shape
                (auctions, candidates).
            use_modal_context: Whether every auction has the most frequent level of each
                categorical context field instead of a random level. The floor price stays random.

        Returns:
            A click log with one row for each item of `ad_numbers`, in row-major order. The rows of
            one auction have the same context.
        """
        auction_count, candidate_count = ad_numbers.shape
        contexts = self._sample_features(rng, auction_count)
        if use_modal_context:
            contexts |= {field_name: np.zeros(auction_count, int) for field_name in _LEVEL_NAMES}
        features = {
            field_name: column.repeat(candidate_count) for field_name, column in contexts.items()
        }
        features["ad"] = ad_numbers.ravel() - 1  # Ad numbers start at 1, and level indices at 0.
        features["advertiser"] = self._advertiser_index_by_ad[features["ad"]]
        return self._simulate_clicks(rng, features)

    def simulate_batches(self, row_count: int, seed: int) -> Iterator[pl.DataFrame]:
        """Simulate a large click log in batches, to limit memory use.

        Args:
            row_count: Total number of impressions.
            seed: Seed for the features and the clicks.

        Yields:
            Results of `simulate_impressions`, of up to 250,000 rows each.
        """
        rng = np.random.default_rng([seed, _ROW_STREAM])
        for first_row_index in range(0, row_count, _BATCH_ROW_COUNT):
            yield self.simulate_impressions(rng, min(_BATCH_ROW_COUNT, row_count - first_row_index))

    def _sample_features(self, rng: np.random.Generator, row_count: int) -> _Features:
        level_indices = {
            field_name: sample_zipf(rng, len(level_names), row_count)
            for field_name, level_names in _LEVEL_NAMES.items()
        }
        level_indices["advertiser"] = self._advertiser_index_by_ad[level_indices["ad"]]
        floor_prices = rng.lognormal(0, _LOG_FLOOR_PRICE_STANDARD_DEVIATION, row_count).round(2)
        return {"floor_price": floor_prices, **level_indices}

    def _compute_logits(self, features: _Features) -> Float64Array:
        """Return the logit of each row's true click probability."""
        ad_factors = self._factors["ad"][features["ad"]]
        context_factors = sum(
            factors[features[field_name]]
            for field_name, factors in self._factors.items()
            if field_name != "ad"
        )
        interaction_term = (ad_factors * context_factors).sum(axis=1)
        linear_term = sum(
            weights[features[field_name]] for field_name, weights in self._weights.items()
        )
        price_term = _FLOOR_PRICE_WEIGHT * np.log1p(features["floor_price"])
        return np.asarray(self._bias + linear_term + interaction_term + price_term)

    def _simulate_clicks(self, rng: np.random.Generator, features: _Features) -> pl.DataFrame:
        """Sample a click for each row, and return the rows with the names of their levels."""
        probabilities = 1 / (1 + np.exp(-self._compute_logits(features)))
        clicks = rng.random(len(probabilities)) < probabilities
        categorical_columns = {
            field_name: pl.Series(level_names).gather(features[field_name])
            for field_name, level_names in _LEVEL_NAMES.items()
        }
        return pl.DataFrame(
            {
                LABEL_COLUMN: clicks.astype(np.int8),
                "floor_price": features["floor_price"],
                **categorical_columns,
                TRUE_CTR_COLUMN: probabilities.astype(np.float32),
            }
        )


def sample_zipf(
    rng: np.random.Generator, level_count: int, size: int | tuple[int, ...]
) -> Int64Array:
    """Sample level indices from Zipf's law, with P(index i) proportional to (i + 1)^-1.1.

    Args:
        rng: Generator to sample with.
        level_count: Number of levels.
        size: Shape of the result.

    Returns:
        Indices from 0 to `level_count - 1`.
    """
    relative_frequencies = np.arange(1.0, level_count + 1) ** -_ZIPF_EXPONENT
    return rng.choice(level_count, size, p=relative_frequencies / relative_frequencies.sum())
