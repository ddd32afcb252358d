"""Import cycles, also those of a package's `__init__`, which import-linter's `acyclic_siblings` does not see."""

import grimp


def test_no_modules_import_each_other_in_a_cycle():
    graph = grimp.build_graph("samerun", cache_dir=None)  # with the imports in functions and under TYPE_CHECKING
    graph.remove_module("samerun")  # it imports its names lazily
    cycles = [
        " -> ".join([module, *way_back])
        for module in sorted(graph.modules)
        for imported in sorted(graph.find_modules_directly_imported_by(module))
        if (way_back := graph.find_shortest_chain(imported, module))
    ]
    assert cycles == []
