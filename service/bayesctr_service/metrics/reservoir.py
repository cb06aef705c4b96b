"""Sample one item uniformly from a stream of unknown length (reservoir sampling)."""

import random


class ReservoirSampler[Item]:
    """Reservoir of size 1, in which item number n replaces `selected_item` with probability 1 / n.

    Items are numbered from 1. After item n is selected, the probability that no item up to number m
    replaces it is n / m. One uniform random number u in (0, 1] therefore determines the next
    selected item: the first item whose number exceeds n / u, which is `_replacement_threshold`.

    Attributes:
        selected_item: A uniformly random item of those added, or None if no item was added.
        item_count: Number of items added.
    """

    def __init__(self) -> None:
        self.selected_item: Item | None = None
        self.item_count = 0
        self._replacement_threshold = 0.0

    def add_item(self, item: Item) -> None:
        """Count an item, and make it the `selected_item` with probability 1 / `item_count`.

        Args:
            item: Next item of the stream.
        """
        self.item_count += 1
        if self.item_count > self._replacement_threshold:
            self.selected_item = item
            self._replacement_threshold = self.item_count / (1 - random.random())
