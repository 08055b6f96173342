"""Paddle's auto-parallel tensors on meshes of two dimensions. These need four ranks."""

from ranks.meshes import assert_as_one_process, mesh_of, scaled_and_clipped

SHAPES = [(6, 4), (4, 6), (4, 4), (8,), (3, 2)]


def case_a_grid_has_the_bits_of_one_process(w):
    dist, grid = w.dist, mesh_of(w, [[0, 1], [2, 3]], "dp", "mp")
    copy, rows, columns = dist.Replicate(), dist.Shard(0), dist.Shard(1)
    placements = [copy, rows], [copy, columns], [rows, columns], [copy, copy]
    layouts = [(grid, list(each)) for each in placements] + [None]
    assert_as_one_process(w, layouts, scaled_and_clipped(w), shapes=SHAPES)

    layouts[2] = layouts[3]
    stage = dist.ShardingStage1("dp", grid)
    program = scaled_and_clipped(w, lambda inner: dist.shard_optimizer(inner, stage))
    assert_as_one_process(w, layouts, program, shapes=SHAPES)


def case_two_stages_of_two_ranks_have_the_bits_of_one_process(w):
    first, last = mesh_of(w, [0, 1]), mesh_of(w, [2, 3])
    shard, copy = [w.dist.Shard(0)], [w.dist.Replicate()]
    layouts = [(last, shard), (first, shard), (last, copy), (first, copy), None]
    assert_as_one_process(w, layouts, scaled_and_clipped(w), shapes=SHAPES)
