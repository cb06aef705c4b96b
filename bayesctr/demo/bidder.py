"""Simulate a bidder that requests predictions, selects ads and sends feedback over HTTP.

It also records each candidate's true CTR from the simulator, so that the demo can score the
selections. A *modal* ad or context is the one that is most frequent in the simulated traffic.
"""

from typing import Any

import numpy as np

from bayesctr.client import Client
from bayesctr_featurestore.spec_inference.column_types import TRUE_CTR_COLUMN
from bayesctr_trainer.simulation import AD_COUNT, AD_FIELDS, LABEL_COLUMN, AdSimulator

CANDIDATES_PER_AUCTION = 5
AUCTIONS_PER_BATCH = 50
_SEED = 1
"""Seed of the auctions. It differs from the seed of the demo's training data."""
_MODAL_AD_NUMBER = 1
"""The simulator numbers its ads from 1, in order of descending frequency."""
_EXISTING_AD_NUMBER_LIMIT = 100
"""Exclusive upper bound of the numbers of the ads that compete with the new ad."""
_RARE_AD_COUNT = 20
"""Number of *rare* ads: the ads with the lowest frequency, from which the new ad is chosen."""
_RARE_AD_AUCTION_COUNT = 200
"""Number of simulated auctions over which the true CTR of each rare ad is averaged."""
_NEW_AD_INDEX = 0
"""Index of the new ad among the candidates of each auction."""


class Bidder:
    """Bidder that chooses by Thompson sampling among existing ads and one new ad.

    The demo removes the new ad from the training data, so the model can only learn it online.

    Attributes:
        new_ad_id: Value of the `ad` field of the new ad.
        new_ad_request: Body of a `/predict` request for the new ad in the modal context.
        new_ad_true_ctr: True CTR of the new ad in the context of `new_ad_request`.
        modal_ad: Field values of the ad that is most frequent in the training data.
        auction_count: Number of completed auctions.
        new_ad_impression_count: Number of those auctions in which the new ad was chosen.
    """

    def __init__(self, simulator: AdSimulator, client: Client) -> None:
        """Choose the new ad. No request is sent yet.

        Args:
            simulator: Source of the auctions and their true CTRs.
            client: Client of the service.
        """
        self._simulator = simulator
        self._client = client
        self._rng = np.random.default_rng(_SEED)
        self._new_ad_number = self._choose_new_ad_number()

        # The row becomes the context when its label, true CTR and ad fields are removed.
        context = self._simulate_row_in_modal_context(self._new_ad_number)
        del context[LABEL_COLUMN]
        self.new_ad_id: str = context["ad"]
        self.new_ad_true_ctr: float = context.pop(TRUE_CTR_COLUMN)
        new_ad = _pop_ad_fields(context)
        self.new_ad_request: dict[str, Any] = {"context": context, "candidates": [new_ad]}
        self.modal_ad = _pop_ad_fields(self._simulate_row_in_modal_context(_MODAL_AD_NUMBER))

        self.auction_count = 0
        self.new_ad_impression_count = 0
        # Sums over the auctions, in the order of the result of `compute_mean_true_ctrs`.
        self._true_ctr_sums = np.zeros(3)

    def run_auction_batch(self) -> None:
        """Run `AUCTIONS_PER_BATCH` auctions, then send the impressions and the clicks."""
        ad_numbers = self._rng.integers(
            low=1, high=_EXISTING_AD_NUMBER_LIMIT, size=(AUCTIONS_PER_BATCH, CANDIDATES_PER_AUCTION)
        )
        ad_numbers[:, _NEW_AD_INDEX] = self._new_ad_number
        # There is one row for each candidate, and the rows of an auction are consecutive.
        rows = self._simulator.simulate_auctions(self._rng, ad_numbers).to_dicts()
        impressions = []
        clicks = []
        for start_index in range(0, len(rows), CANDIDATES_PER_AUCTION):
            auction_rows = rows[start_index : start_index + CANDIDATES_PER_AUCTION]
            impression, is_clicked = self._run_auction(auction_rows)
            impressions.append(impression)
            if is_clicked:
                clicks.append({"type": "click", "id": impression["id"]})
        self._client.feedback(impressions)
        self._client.feedback(clicks)

    def predict_new_ad(self) -> dict[str, float]:
        """Return the service's current prediction for `new_ad_request`."""
        (prediction,) = self._client.predict(**self.new_ad_request)["predictions"]
        return dict(prediction)

    def compute_mean_true_ctrs(self) -> tuple[float, float, float]:
        """Return the true CTR of three selection policies, averaged over the completed auctions.

        The policies select a random candidate, the candidate that this bidder chose, and the
        candidate with the highest true CTR.
        """
        random_ctr, chosen_ctr, best_ctr = self._true_ctr_sums / max(self.auction_count, 1)
        return random_ctr, chosen_ctr, best_ctr

    def _choose_new_ad_number(self) -> int:
        """Return the number of the rare ad with the highest mean true CTR in simulated auctions.

        Thompson sampling would stop selecting a low-CTR ad, so its interval would stop narrowing.
        """
        rare_ad_numbers = np.arange(AD_COUNT - _RARE_AD_COUNT, AD_COUNT) + 1
        auctions = self._simulator.simulate_auctions(
            self._rng, np.tile(rare_ad_numbers, (_RARE_AD_AUCTION_COUNT, 1))
        )
        true_ctrs = auctions[TRUE_CTR_COLUMN].to_numpy().reshape(_RARE_AD_AUCTION_COUNT, -1)
        return int(rare_ad_numbers[true_ctrs.mean(axis=0).argmax()])

    def _simulate_row_in_modal_context(self, ad_number: int) -> dict[str, Any]:
        """Return a click log row for the ad with `ad_number` in the modal context."""
        rows = self._simulator.simulate_auctions(
            self._rng, np.array([[ad_number]]), use_modal_context=True
        )
        return rows.row(0, named=True)

    def _run_auction(self, rows: list[dict[str, Any]]) -> tuple[dict[str, Any], bool]:
        """Choose the candidate with the highest `sample`, and update the counts and CTR sums.

        Args:
            rows: One click log row for each candidate. The label, the true CTR and the ad fields
                are removed from each row in place.

        Returns:
            The impression event of the chosen candidate, and whether it was clicked.
        """
        true_ctrs = [row.pop(TRUE_CTR_COLUMN) for row in rows]
        labels = [row.pop(LABEL_COLUMN) for row in rows]
        candidates = [_pop_ad_fields(row) for row in rows]
        context = rows[0]  # The remaining fields are the same in every row.
        predictions = self._client.predict(context, candidates)["predictions"]
        chosen_index = int(np.argmax([prediction["sample"] for prediction in predictions]))
        impression = {
            "type": "impression",
            "id": str(self.auction_count),
            "context": context,
            "candidate": candidates[chosen_index],
        }

        self.auction_count += 1
        if chosen_index == _NEW_AD_INDEX:
            self.new_ad_impression_count += 1
        self._true_ctr_sums += np.mean(true_ctrs), true_ctrs[chosen_index], max(true_ctrs)
        return impression, bool(labels[chosen_index])


def _pop_ad_fields(row: dict[str, Any]) -> dict[str, str]:
    """Remove the fields that describe the ad from `row`, and return them."""
    return {name: row.pop(name) for name in AD_FIELDS}
