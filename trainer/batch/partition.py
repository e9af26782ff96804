"""Which update trains on each sample, and which rank owns it."""

from dataclasses import dataclass


def part(ids: range, index: int, parts: int) -> range:
    """Split `ids` into consecutive parts that differ by at most one id, and return one. The first is not empty."""
    return ids[-(-len(ids) * index // parts) : -(-len(ids) * (index + 1) // parts)]


@dataclass(frozen=True)
class Partition:
    """Numbers the samples of some groups, splits them into updates, and gives each rank a part of each update.

    An update's samples do not depend on the number of ranks, so neither does what is learned.
    """

    groups: range
    group_size: int
    updates: int
    ranks: int

    @property
    def ids(self) -> range:
        return range(self.groups.start * self.group_size, self.groups.stop * self.group_size)

    def members(self, group: int) -> range:
        """Return the ids of a group's samples."""
        return range(group * self.group_size, (group + 1) * self.group_size)

    def locate(self, id: int) -> tuple[int, int]:
        """Return the group of the sample with this id, and its index in the group."""
        return divmod(id, self.group_size)

    def by_update(self, rank: int) -> list[range]:
        """Return the ids that a rank owns in each update. Updates without any sample are left out."""
        updates = (part(self.ids, index, self.updates) for index in range(self.updates))
        return [part(update, rank, self.ranks) for update in updates if update]

    def ids_of(self, rank: int) -> list[int]:
        return [id for ids in self.by_update(rank) for id in ids]

    def groups_of(self, rank: int) -> list[int]:
        """Return the groups of which a rank owns at least one sample."""
        return list(dict.fromkeys(self.locate(id)[0] for id in self.ids_of(rank)))

    def owner_rank(self, id: int) -> int:
        update = part(self.ids, (id - self.ids.start) * self.updates // len(self.ids), self.updates)
        return (id - update.start) * self.ranks // len(update)
