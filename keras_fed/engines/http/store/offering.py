"""The run that a store offers its standing sites, and where each of them stands on it."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection

from keras_fed.engines.http.protocol.joining import APPROVED, DECLINED, WAITING, Introduction
from keras_fed.engines.http.protocol.offers import Offer
from keras_fed.engines.http.protocol.wire import Declined

ASKED = "asked"


@dataclasses.dataclass
class Offering:
    """An offer, the clients that it is for, and the other members at that time."""

    offer: Offer | None = None
    clients: Collection[str] = ()
    others: Collection[str] = ()

    def state(self, client: str, worker: Introduction) -> str:
        """Returns a site's answer to the offer, `ASKED` if it has yet to give one, or "" if it is not asked."""
        if worker.site is None or self.offer is None or client not in self.clients:
            return ""
        return worker.site.state if worker.site.offer == self.offer.id else ASKED

    def is_ready(self, client: str, worker: Introduction) -> bool:
        """Returns whether what a worker has said of its model and data holds for the present run."""
        return worker.site is None or self.state(client, worker) == APPROVED

    def why_not(self, client: str, worker: Introduction) -> Declined | None:
        """Returns why a site takes no task of the present run, if it has said so."""
        state = self.state(client, worker)
        if worker.site is not None and state == DECLINED:
            return Declined(worker.site.why)
        return Declined("the site has yet to approve the run") if state == WAITING else None
