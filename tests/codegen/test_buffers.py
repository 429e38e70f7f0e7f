"""Buffer placement: following a plan gives the graph's values, within the chip's memory."""

import collections

import numpy as np
import pytest
from codegen.graphs import binary, load, new_graph, repeat, transpose, unary

from jax_nki.codegen.graph import Carry, Loop, LoopResult, ops
from jax_nki.codegen.plan.buffers import place_buffers
from jax_nki.codegen.plan.commands import Allocate, Compute, Copy, Free, RunLoop, Space
from jax_nki.codegen.plan.fusion import Schedule


def plan_of(graph):
    return place_buffers(Schedule(graph))


def loop_of(plan):
    (loop,) = (command for command in plan.commands if isinstance(command, RunLoop))
    return loop


def counted(commands):
    return collections.Counter(map(type, commands))


def test_a_carry_is_updated_in_the_buffer_of_its_initial_value():
    with new_graph() as graph:
        graph.outputs = repeat(2, lambda c: [unary("exp", unary("tanh", c))], load(0))
    plan = plan_of(graph)
    assert counted(loop_of(plan).body) == {Compute: 1}
    assert counted(plan.commands)[Copy] == 2  # The load and the store.


def test_exchanging_carries_takes_one_spare_buffer():
    with new_graph() as graph:
        graph.outputs = repeat(2, lambda a, b, c: [b, c, a], load(0), load(1), load(2))
    assert counted(loop_of(plan_of(graph)).body) == {Allocate: 1, Copy: 4, Free: 1}


def test_a_long_chain_in_a_loop_reuses_two_buffers():
    def body(c):
        for _ in range(10):
            c = transpose(unary("exp", c))
        return [c]

    with new_graph() as graph:
        graph.outputs = repeat(2, body, load(0))
    assert loop_of(plan_of(graph)).sbuf_bytes <= 2 * 128 * 4


@pytest.mark.parametrize(("chip", "count"), [("trn1", 3), ("trn2", 4), ("trn3", 5)])
def test_a_chip_with_more_sbuf_keeps_more_carries_there(chip, count):
    with new_graph(chip) as graph:
        initial = [load(position, (1024, 1024)) for position in range(6)]  # 32 KiB a partition.
        graph.outputs = repeat(2, lambda *xs: [unary("exp", x) for x in xs], *initial)
    (group,) = loop_of(plan_of(graph)).body
    assert len({each.allocation for each in group.buffers.values() if each.on_chip}) == count


def random_graph(rng, chip):
    shape2d = [(128, 128), (512, 512), (1024, 1024), (1536, 1536)][rng.integers(4)]

    def extend(values, depth):
        def pick():
            return values[-1 - rng.integers(min(len(values), 8))]

        def body(*state):
            return extend([*values, *state], depth + 1)[: len(state)]

        for _ in range(rng.integers(2, 12)):
            choice = rng.integers(8 if depth < 2 else 6)
            if choice < 3:
                values.append(binary("add", pick(), pick()))
            elif choice < 6:
                values.append(transpose(pick()))
            else:
                initial = [pick() for _ in range(rng.integers(1, 4))]
                values.extend(repeat(int(rng.integers(4)), body, *initial, hoists=choice == 6))
        return [pick() for _ in range(3)]

    with new_graph(chip) as graph:
        graph.outputs = extend([load(position, shape2d) for position in range(3)], 0)
    return graph


def value_of(node, operands):
    """Stands for a matrix with a hash of all that went into it."""
    if isinstance(node.op, ops.Fill):
        return node.op.value
    return operands[0] if isinstance(node.op, ops.ConcatFlat) else hash((node.op, *operands))


def evaluate(scope, values):
    for node in scope.nodes:
        if isinstance(loop := node.op, Loop):
            state = {carry.node: values[carry.initial] for carry in loop.carries}
            for _ in range(values[loop.count]):
                inner = evaluate(loop.body, values | state)
                state = {carry.node: inner[carry.next_value] for carry in loop.carries}
            values |= state
        elif isinstance(node.op, LoopResult):
            values[node] = values[node.op.carry.node]
        elif not isinstance(node.op, Carry):
            values[node] = value_of(node, [values[each] for each in node.operands])
    return values


def follow(commands, memory, in_use):
    """Runs a plan on `memory`, in which a freed allocation loses its contents."""
    for command in commands:
        match command:
            case Allocate(allocation):
                assert allocation not in in_use
                in_use.add(allocation)
            case Free(allocation):
                in_use.remove(allocation)
                memory.pop(allocation, None)
            case Copy(dst, src):
                memory[dst.allocation] = memory[src.allocation]
            case Compute(group, buffers, overwriting):
                values = {node: memory[buffers[node].allocation] for node in group.reads}
                read = {buffers[node].allocation for node in group.reads}
                for node in group.nodes:
                    values[node] = value_of(node, [values[each] for each in node.operands])
                    if node in buffers:
                        assert node in overwriting or buffers[node].allocation not in read
                        memory[buffers[node].allocation] = values[node]
            case RunLoop(body, control):
                for _ in range(memory[control.allocation]):
                    follow(body, memory, {each for each in in_use if each.space is Space.SBUF})


def sbuf_allocations(commands):
    for command in commands:
        if isinstance(command, Allocate) and command.allocation.space is Space.SBUF:
            yield command.allocation
        yield from sbuf_allocations(getattr(command, "body", ()))


@pytest.mark.parametrize("chip", ["trn1", "trn3"])
def test_random_plans_give_the_graphs_values_and_fit(chip):
    for seed in range(300):
        graph = random_graph(np.random.default_rng(seed), chip)
        plan, expected = plan_of(graph), evaluate(graph.top, {})
        memory = {each: hash((ops.Input(position),)) for position, each in plan.inputs.items()}
        inputs, in_use = dict(memory), set()
        for command in plan.commands:
            held = {each for each in in_use if each.space is Space.SBUF}
            held |= set(sbuf_allocations([command]))
            assert sum(each.nbytes for each in held) < plan.capacity, seed
            follow([command], memory, in_use)
        assert [memory[x] for x in plan.outputs] == [expected[x] for x in graph.outputs], seed
        assert inputs.items() <= memory.items(), seed
