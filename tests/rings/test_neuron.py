"""The ring ops, lowered for Neuron against the double of AWS's package."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh
from neuron_double import assert_neuron_accepts, installed, kernel_calls, lower_for_neuron
from ring_support import Op, arguments_for, every_op, together, without_min
from support import mesh_of, per_rank

import jax_nki
from jax_nki import KernelError, KernelWarning

XLA_COLLECTIVE = r"stablehlo\.(all_gather|all_reduce|all_to_all|reduce_scatter|collective_permute)"


def ops_on(n):
    source = Op(lambda x: x * jax_nki.ring_source(1, "x").astype(x.dtype), None, ((2,),))
    return without_min(every_op("x", n)) | {"source": source}


def gradient(function):
    return jax.grad(lambda x: sum((leaf**2).sum() for leaf in function(x).values()))


@pytest.mark.parametrize("lnc, check_vma", [(1, True), (2, False)])
def test_each_op_its_vmap_and_its_gradient_are_only_nki_calls(lnc, check_vma):
    ops = ops_on(4)
    ours, _ = together(ops)
    sharded = functools.partial(per_rank, mesh=mesh_of(y=2, x=4), check_vma=check_vma)
    with installed("0.7.0", lnc=lnc) as double:
        plain = lower_for_neuron(sharded(ours), arguments_for(ops, 8))
        mapped = lower_for_neuron(sharded(jax.vmap(ours)), arguments_for(ops, 8, lead=(3,)))
        backward = lower_for_neuron(gradient(sharded(ours)), arguments_for(ops, 8))
    for text in (plain, mapped, backward):
        assert_neuron_accepts(text)
        assert "stablehlo.dot" not in text
    assert not re.search(XLA_COLLECTIVE, plain + mapped)
    # Where a replicated result is used as a varying one, JAX itself sums its cotangents.
    assert set(re.findall(XLA_COLLECTIVE, backward)) == ({"all_reduce"} if check_vma else set())
    assert len(kernel_calls(plain)) == len(kernel_calls(mapped)) == len(ops)
    assert any("all_gather_outer" in call["func_name"] for call in kernel_calls(backward))
    assert {call.program.target.lnc for call in double.calls} == {lnc}


def test_pytrees_and_integers_are_one_call_too():
    def hops(x):
        tree = [(x, x.astype(jnp.int32)), x.astype(jnp.bfloat16)]
        moved = jax_nki.ring_permute(tree, "x", by_channel=True)
        return jax_nki.ring_permute_reduce(moved, tree, "x", by_channel=True)

    with installed("0.7.0", lnc=2):
        text = lower_for_neuron(per_rank(hops, mesh_of(x=4)), np.ones((4, 3), np.float32))
    assert_neuron_accepts(text)
    assert len(kernel_calls(text)) == 2


def test_one_rank_and_empty_arrays_need_no_kernel():
    ops = ops_on(1)
    with installed():
        alone = lower_for_neuron(per_rank(together(ops)[0], mesh_of(x=1)), arguments_for(ops, 1))
        gather = per_rank(lambda x: jax_nki.ring_all_gather(x, "x"), mesh_of(x=3))
        empty = lower_for_neuron(gather, np.ones((3, 0), np.float32))
    for text in (alone, empty):
        assert not kernel_calls(text) and not re.search(XLA_COLLECTIVE, text)


def total(x):
    return jax_nki.ring_all_reduce(x, "x")


def test_doubtful_meshes_are_refused_or_warned_of_with_the_way_out():
    way_out, x = r'target\(collectives="xla"\)', np.ones((8, 2), np.float32)
    reversed_mesh = Mesh(np.array(jax.devices()[::-1]), ("x",))
    with installed():
        with pytest.raises(KernelError, match=way_out):
            lower_for_neuron(per_rank(total, reversed_mesh), x)
        with pytest.warns(KernelWarning, match=way_out):
            lower_for_neuron(per_rank(total, mesh_of(x=4, y=2)), x)
        with jax_nki.target(collectives="xla"):
            for mesh in (reversed_mesh, mesh_of(x=4, y=2)):
                assert "all_reduce" in lower_for_neuron(per_rank(total, mesh), x)


def test_xla_collectives_need_no_sdk_and_are_accepted():
    ops = ops_on(3)
    run = per_rank(together(ops)[0], mesh_of(x=3))
    with jax_nki.target(collectives="xla"):
        forward, backward = (
            lower_for_neuron(f, arguments_for(ops, 3)) for f in (run, gradient(run))
        )
    for text in (forward, backward):
        assert_neuron_accepts(text)
        assert not kernel_calls(text)


def test_xla_collectives_never_reduce_integers():
    def sums(x):
        return total(x), jax_nki.ring_reduce_scatter(x, "x")

    with jax_nki.target(collectives="xla"):
        text = lower_for_neuron(per_rank(sums, mesh_of(x=3)), np.ones((3, 3), np.int32))
    assert_neuron_accepts(text)
    assert not re.search(r"stablehlo\.(all_reduce|reduce|reduce_scatter)\b", text)
