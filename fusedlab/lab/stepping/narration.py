"""Say what happened in a step, from the pictures before it and after it."""

from collections.abc import Iterator

from fusedlab.faults.graph import Graph, GraphNode, SaveState
from fusedlab.lab.stepping.run import Moment


def narrate(now: Moment, before: Moment | None) -> str:
    if node := now.graph.node(now.running):
        return _of_node(node, now, before.graph if before else now.graph)
    if now.has_raised:
        return "This statement raises."
    if now.flows is not None:
        return "Backward starts. It runs each node once, from the last to the first."
    old = before.graph if before else Graph()
    sentences = [*_writes(now.graph, old), *_names(now.graph, old), *_saves(now.graph, old)]
    return " ".join(sentences) or "No name, storage or node changes."


def _names(graph: Graph, old: Graph) -> Iterator[str]:
    fresh = []
    for name in graph.names:
        earlier = old.name(name.text)
        if earlier and earlier.storage == name.storage:
            node = graph.node(name.grad_fn)
            if node and earlier.grad_fn != name.grad_fn:
                yield f"`{name.text}.grad_fn` moves to {node.name}."
        elif (first := _storage_name(graph, name.storage)) != f"`{name.text}`":
            yield f"`{name.text}` shares the storage of {first}."
        elif not old.storage(name.storage):
            fresh.append(f"`{name.text}`")
    if fresh:
        verb = "gets a new storage" if len(fresh) == 1 else "get new storages"
        yield f"{' and '.join(fresh)} {verb}."


def _writes(graph: Graph, old: Graph) -> Iterator[str]:
    for storage in graph.storages:
        earlier, name = old.storage(storage.number), _storage_name(graph, storage.number)
        if earlier and earlier.version != storage.version:
            yield f"The write takes {name} to version {storage.version}."
        elif earlier and repr(earlier.values) != repr(storage.values):
            yield f"The values of {name} change, and its version stays at {storage.version}."


def _saves(graph: Graph, old: Graph) -> Iterator[str]:
    for node in graph.nodes:
        earlier = old.node(node.number)
        for saved in node.saves:
            if earlier and saved in earlier.saves:
                continue
            what = f"{_storage_name(graph, saved.storage)} at version {saved.version}"
            if saved.state is SaveState.OVERWRITTEN:
                yield f"{node.name} saved {what}, and can no longer read it."
            elif saved.state is SaveState.CHANGED:
                yield f"{node.name} saved {what}, and its check cannot notice this change."
            elif saved.storage is not None and not earlier:
                yield f"{node.name} saves {what}."


def _of_node(node: GraphNode, now: Moment, old: Graph) -> str:
    if now.has_raised:
        for saved in node.saves:
            if saved.state is SaveState.OVERWRITTEN and (box := now.graph.storage(saved.storage)):
                return (
                    f"{node.name} needs version {saved.version}, finds {box.version}, and raises."
                )
        return f"{node.name} raises."
    if node.leaf:
        return f"The gradient has reached `{node.leaf}`, and is added into its `.grad`."
    had = [saved for saved in (old.node(node.number) or node).saves if saved.storage is not None]
    if not had:
        return f"{node.name} needs no saved storage to pass the gradient on."
    reads = " and ".join(
        f"{_storage_name(old, saved.storage)} at version {saved.version}"
        + (", with changed values" if saved.state is SaveState.CHANGED else "")
        for saved in had
    )
    is_freed = any(saved.state is SaveState.FREED for saved in node.saves)
    end = "and frees what it saved" if is_freed else "and keeps what it saved"
    return f"{node.name} reads {reads}, passes the gradient on, {end}."


def _storage_name(graph: Graph, number: int | None) -> str:
    names = (f"`{name.text}`" for name in graph.names if name.storage == number)
    return next(names, "a storage with no name")
