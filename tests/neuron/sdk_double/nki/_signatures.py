"""The functions of NKI 0.7 and 0.8: parameters in order, with `=` after the optional ones.

They follow AWS's reference. A `+` before a name means that it came with 0.8.
"""

ISA = """
activate2(dst op data imm0 imm1 op0 op1 relu_param= reverse0= reverse1= reduce_op= reduce_res=
    reduce_cmd= engine= name=)
activation(dst op data bias= scale= reduce_op= reduce_res= reduce_cmd= engine= name=)
activation_reduce(dst op data reduce_op reduce_res bias= scale= name=)
affine_select(dst pattern channel_multiplier on_true_tile on_false_value cmp_op= offset= name=)
bn_aggr(dst data name=)
bn_stats(dst data name=)
core_barrier(data cores engine= name=)
dma_compute(dst srcs reduce_op scales= unique_indices= oob_mode= name=)
dma_copy(dst src priority= oob_mode= dge_mode= engine= name= +dma_engines=)
dma_transpose(dst src axes= priority= dge_mode= oob_mode= name=)
dropout(dst data prob name=)
exponential(dst src max_value= reduce_res= reduce_cmd= reduce_init= name=)
get_nc_sub_version()
get_nc_version()
iota(dst pattern offset= channel_multiplier= name=)
local_gather(dst src_buffer index num_elem_per_idx= num_valid_indices= name=)
max8(dst src name=)
memset(dst value engine= name=)
nc_find_index8(dst data vals name=)
nc_match_replace8(dst data vals imm dst_idx= name=)
nc_matmul(dst stationary moving is_stationary_onezero= is_moving_onezero= is_transpose= accumulate=
    tile_position= tile_size= perf_mode= name=)
nc_matmul_mx(dst stationary moving stationary_scale moving_scale tile_position= tile_size=
    accumulate= name=)
nc_n_gather(dst data indices name=)
nc_stream_shuffle(dst src shuffle_mask name=)
nc_transpose(dst data engine= name=)
nonzero_with_count(dst src index_offset= padding_val= name=)
quantize_mx(dst src dst_scale name=)
rand2(dst min max name=)
rand_get_state(dst engine= name=)
rand_set_state(src_seeds engine= name=)
range_select(dst on_true_tile comp_op0 comp_op1 bound0 bound1 reduce_cmd= reduce_res= reduce_op=
    range_start= on_false_value= name=)
reciprocal(dst data name=)
register_alloc(x=)
register_load(dst src)
register_move(dst src)
register_store(dst src)
rng(dst engine= name=)
+scalar_alu(data1 data2 op name=)
scalar_load(src +engine=)
scalar_store(dst value +engine=)
scalar_tensor_tensor(dst data op0 operand0 op1 operand1 reverse0= reverse1= reduce_cmd= reduce_op=
    reduce_res= name=)
select_reduce(dst predicate on_true on_false reduce_res= reduce_cmd= reduce_op= reverse_pred= name=)
sendrecv(src dst send_to_rank recv_from_rank pipe_id dma_engine= name=)
sendrecv_compute(src dst send_to_rank recv_from_rank reduce_op name=)
sequence_bounds(dst segment_ids name=)
set_rng_seed(src_seeds name=)
tensor_copy(dst src engine= name=)
tensor_copy_predicated(dst src predicate reverse_pred= name=)
tensor_partition_reduce(dst op data name=)
tensor_reduce(dst op data axis negate= keepdims= name= +engine=)
tensor_scalar(dst data op0 operand0 reverse0= op1= operand1= reverse1= engine= name=)
tensor_scalar_cumulative(dst src op0 op1 imm0 imm1= reduce_cmd= name=)
tensor_scalar_reduce(dst data op0 operand0 reduce_op reduce_res= reverse0= reduce_cmd= reduce_init=
    reduce_res_negate= name=)
tensor_tensor(dst data1 data2 op engine= name=)
tensor_tensor_scan(dst data0 data1 initial op0 op1 reverse0= reverse1= name=)
topk(val_dst idx_dst src n sorted= name=)
"""

LNC = """
core_barrier(data cores engine= name=)
sendrecv(src dst send_to_rank recv_from_rank dma_engine= name= priority=)
sendrecv_compute(src dst send_to_rank recv_from_rank reduce_op name= priority=)
"""

LANGUAGE = """
abs(x dtype=)  abs_max(x y dtype=)  abs_min(x y dtype=)  add(x y dtype=)
affine_range(start stop= step=)  all(x axis dtype=)  arctan(x dtype=)  bitwise_and(x y dtype=)
bitwise_or(x y dtype=)  bitwise_xor(x y dtype=)  broadcast_to(x shape dtype=)  ceil(x dtype=)
copy(x dtype=)  cos(x dtype=)  device_print(print_prefix tensor)  divide(x y dtype=)
dropout(x rate dtype=)  ds(start size)  equal(x y dtype=)
empty_like(x dtype= buffer= name= transpose_axes= address=)
erf(x dtype=)  erf_dx(x dtype=)  exp(x dtype=)  expand_dims(x axis)  floor(x dtype=)
fmod(x y dtype=)  fori_loop(lower upper body_fun step= +unroll=)
full(shape fill_value dtype buffer= name=)  gather_flattened(data indices axis= dtype=)
gelu(x dtype=)  gelu_apprx_sigmoid(x dtype=)  gelu_apprx_sigmoid_dx(x dtype=)
gelu_apprx_tanh(x dtype=)  gelu_dx(x dtype=)  greater(x y dtype=)  greater_equal(x y dtype=)
+if_else(cond then_fn else_fn=)  invert(x dtype=)  is_hbm(buffer)  is_on_chip(buffer)
is_psum(buffer)  is_sbuf(buffer)  left_shift(x y dtype=)  less(x y dtype=)  less_equal(x y dtype=)
load(src dtype=)  load_transpose2d(src dtype=)  log(x dtype=)  logical_and(x y dtype=)
logical_not(x dtype=)  logical_or(x y dtype=)  logical_xor(x y dtype=)  matmul(x y transpose_x=)
max(x axis dtype= keepdims=)  maximum(x y dtype=)  mean(x axis dtype= keepdims=)
min(x axis dtype= keepdims=)  minimum(x y dtype=)  mish(x dtype=)  mod(x y dtype=)
multiply(x y dtype=)  ndarray(shape dtype buffer= name= address=)  negative(x dtype=)  no_reorder()
not_equal(x y dtype=)  num_programs(axes=)  ones(shape dtype buffer= name=)  power(x y dtype=)
prod(x axis dtype= keepdims=)  program_id(axis=)  program_ndim()  rand(shape dtype buffer= name=)
random_seed(seed)  reciprocal(x dtype=)  relu(x dtype=)  right_shift(x y dtype=)
rms_norm(x w axis n epsilon= dtype= compute_dtype=)  rsqrt(x dtype=)
sequential_range(start stop= step=)  shared_constant(constant)
shared_identity_matrix(n dtype= dst=)  sigmoid(x dtype=)  sign(x dtype=)  silu(x dtype=)
silu_dx(x dtype=)  sin(x dtype=)  softmax(x axis= dtype=)  softplus(x dtype=)  sqrt(x dtype=)
square(x dtype=)  static_range(start stop= step=)  store(dst value)  subtract(x y dtype=)
sum(x axis dtype= keepdims=)  tan(x dtype=)  tanh(x dtype=)  transpose(x dtype=)  trunc(x dtype=)
var(x axis dtype= keepdims=)  where(condition x y dtype=)  while_loop(init body_fun)
zeros(shape dtype buffer= name=)  zeros_like(x dtype= buffer= name=)
alloc_blocks(tile_shape block_shape element_shape buffer dtype address= name=)
alloc_tiles(tile_shape element_shape buffer dtype address= name=)
blocks(source tile_shape= block_shape=)  tiles(source tile_shape=)
log1p(x dtype=)  profiler_region_close()  profiler_region_open(label color=)
"""

COLLECTIVES = """
all_gather(srcs dsts replica_group collective_dim priority= name=)
all_gather_v(srcs dsts replica_group metadata_tensor recv_counts_known= has_rdispls= priority=
    name=)
all_gather_v_prepare(srcs dsts replica_group metadata_tensor recv_counts_known= has_rdispls=
    priority= name=)
all_gather_v_trigger(prepare_instr name=)
all_reduce(srcs dsts replica_group op priority= name=)
all_to_all(srcs dsts replica_group collective_dim priority= name=)
all_to_all_v(srcs dsts replica_group metadata_tensor recv_counts_known= has_rdispls= priority=
    name=)
all_to_all_v_prepare(srcs dsts replica_group metadata_tensor recv_counts_known= has_rdispls=
    priority= name=)
all_to_all_v_trigger(prepare_instr name=)
collective_permute(srcs dsts source_target_pairs priority= name=)
collective_permute_implicit(srcs_by_channel dsts_by_channel replica_group channel_ids= priority=
    name=)
collective_permute_implicit_current_processing_rank_id(iteration_id replica_group channel_id= name=)
collective_permute_implicit_reduce(srcs0_by_channel srcs1_by_channel dsts_by_channel replica_group
    op channel_ids= priority= name=)
rank_id(name=)
reduce_scatter(srcs dsts replica_group collective_dim op priority= name=)
"""
