"""A parcel desk: find a customer's parcel, and redirect it. The second call needs the result of the first.

accelerate launch mix_chord.py --config configs/mix_chord/parcels.yaml
"""

import random
from typing import Any

from tasks.contract import EndEpisode

NAMES = "Ana Ben Eva Finn Hugo Ida Jack Kim Leo Mia Nora Omar Paul Rosa Sara Tom Uma Vera Will Zoe"
CITIES = "Oslo Lima Rome Cairo Paris Tokyo Delhi Seoul Bern Riga"
REQUESTS = [
    "Please send {customer}'s parcel to {city}.",
    "{customer} has moved to {city}. Can the parcel follow?",
    "The parcel for {customer} must go to {city} now.",
]


def generate_rows() -> list[dict[str, Any]]:
    rng = random.Random(0)
    rows = []
    for customer in NAMES.split():
        for city in CITIES.split():
            for request in REQUESTS:
                question = request.format(customer=customer, city=city)
                rows.append({"question": question, "customer": customer, "city": city, "parcel": rng.randint(100, 999)})
    return rows


def call(name: str, **arguments: Any) -> dict[str, Any]:
    return {"role": "assistant", "tool_calls": [{"function": {"name": name, "arguments": arguments}}]}


class Environment:
    def __init__(self, row: dict[str, Any]) -> None:
        self.question, self.customer, self.city = row["question"], row["customer"], row["city"]
        self.parcel = int(row["parcel"])
        self.found = self.correct = False
        self.tools = [self.find, self.redirect]

    def find(self, customer: str) -> int:
        """Give the number of a customer's parcel.

        Args:
            customer: The name.
        """
        if customer != self.customer:
            raise LookupError("no such customer")
        self.found = True
        return self.parcel

    def redirect(self, parcel: int, city: str) -> None:
        """Send a parcel to another city.

        Args:
            parcel: Its number.
            city: The city.
        """
        self.correct = (parcel, city) == (self.parcel, self.city)
        raise EndEpisode

    def prompt(self) -> list[dict[str, str]]:
        system = "You work at a parcel desk. Find the parcel first, and then redirect it."
        return [{"role": "system", "content": system}, {"role": "user", "content": self.question}]

    def reward(self) -> dict[str, float]:
        return {"redirected": float(self.correct), "found": 0.2 * self.found}

    def demonstration(self) -> list[dict[str, Any]]:
        return [call("find", customer=self.customer), call("redirect", parcel=self.parcel, city=self.city)]

    def split_key(self) -> tuple[str, str]:
        """No pair of a customer and a city is both trained and evaluated."""
        return self.customer, self.city
