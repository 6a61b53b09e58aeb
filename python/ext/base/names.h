/* The Python objects and attribute names that the extension works with. */
#ifndef RECOUP_NAMES_H
#define RECOUP_NAMES_H

// clang-format off

/* Handed over once by the Python package: see recoup/_pytorch/bridge.py. */
#define TORCH_OBJECTS(X) \
    X(Tensor) X(Parameter) X(RecoupError) X(OutOfMemoryError) X(make_alias) X(use_count) \
    X(outside_function) X(no_dispatch) X(describe) X(is_plain) X(reinterpret) X(with_bits) \
    X(copy_storage) X(allocate) X(address) X(copy_view) X(backward_pass) X(shifted_view) \
    X(storage_pointer) X(dtype_traits) X(push_hooks) X(pop_hooks) X(push_mode) X(pop_mode) \
    X(mode_count) X(compiler_state) X(is_foreign) X(dress) X(version_name) X(base_name) \
    X(pointer_name) X(is_zero_name) X(is_in_custom_backward) X(node_number) X(restride) \
    X(clear_storage)

#define ATTRIBUTE_NAMES(X) \
    X(shape) X(stride) X(storage_offset) X(dtype) X(device) X(is_conj) X(is_neg) X(is_cpu) \
    X(untyped_storage) X(nbytes) X(requires_grad) X(get_device) X(contiguous) X(as_strided) \
    X(clone) X(data) X(__enter__) X(__exit__) X(unpack) X(examine_weight) X(find_weight) \
    X(pack_other) X(note_saved) X(checksum_on_device) X(compare) X(audit) X(runner_for) \
    X(source_line) X(replay_guards) X(rerun) X(agree) X(explain) X(begin_backward) X(before_write) \
    X(copy_common) X(forget_saved) X(fall_back) X(note_written_weight) X(alias_for_rerun) \
    X(compile_context) X(note_reusable) X(reuse) X(rewind) X(draw) X(is_at_risk) \
    X(convolutions_vary) X(numel) X(prepare_tickets) X(note_checked)

// clang-format on

#endif
