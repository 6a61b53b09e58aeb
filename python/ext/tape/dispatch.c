/* Puts each operation of a block on its tape. This is the hot path. */
#include "base/hash.h"
#include "ext/tape/audit.h"
#include "ext/tape/retry.h"
#include "ext/tape/reuse.h"

enum { SMALL_ARRAY_BYTES = 1 << 20, SMALL_CACHE_BYTES = 1 << 20, COUNTER_BYTES = 256 };

static int forget_saves_of(Call *call, int32_t storage) {
    for (size_t i = 0; i < call->saves.count; i++) {
        if (call->saves.at[i].storage != storage) continue;
        PyObject *leaf = PyLong_FromLong(call->saves.at[i].leaf);
        int status = leaf ? take_nothing(METHOD(call, forget_saved, leaf)) : -1;
        Py_XDECREF(leaf);
        if (status < 0) return -1;
    }
    return 0;
}

static bool is_partial_write(const dispatched *p, const operand *o) {
    if (!(p->info->traits & OVERWRITES)) return false;
    const operand *source = &p->call->operands.at[p->call->operands.count - 1];
    /* For an indexed write, only the size of the source tells how much is written. */
    const geometry *view = PyTuple_Size(p->args) > 3 ? &source->view : &o->view;
    return 2 * geometry_elements(view) * view->element_bytes <= (double)storage_size(o->tensor);
}

static bool fills_cache(const dispatched *p, const operand *o) {
    const Call *call = p->call;
    const storage_info *storage = &call->storages.at[o->storage];
    if (p->in_function || o->weight || storage->is_made_here || storage->is_updated ||
        call->writes_whole_argument ||
        (storage->value != RECOUP_NONE && call->values.at[storage->value].is_read))
        return false;
    return is_partial_write(p, o) && storage_size(o->tensor) > SMALL_CACHE_BYTES;
}

/* Causal models write a part of a large cache, attend to it, and later write to it again. A replay
 * would need a copy of the cache, so such a call is re-run on the cache itself, as by PyTorch. A
 * cache that the call only writes to needs neither a copy nor a re-run, unless it is an argument,
 * which the tape would copy. */
static bool needs_cache(dispatched *p) {
    Call *call = p->call;
    if (!call->held_arguments) return false;
    for (size_t i = p->first; i < call->operands.count; i++) {
        const operand *o = &call->operands.at[i];
        storage_info *storage = &call->storages.at[o->storage];
        if (!o->is_written && storage->is_cache) return true;
        if (!o->is_written) continue;
        storage->is_cache = fills_cache(p, o);
        storage->is_updated |= !is_partial_write(p, o);
        if (storage->is_cache && storage->is_argument) return true;
        p->replayable &= !storage->is_cache;
    }
    return false;
}

/* A re-run would repeat a write to what outlives the block, so the call has to be able to undo it.
 * Inside an autograd.Function, an unknown storage is taken for one that the Function allocated
 * without the dispatcher. */
static int note_write(const dispatched *p, const operand *o) {
    Call *call = p->call;
    const storage_info *storage = &call->storages.at[o->storage];
    bool is_models = storage->is_argument || storage->is_shared || o->weight;
    /* A small argument is a counter or the like, which a re-run may set again. */
    call->writes_whole_argument |=
        storage->is_argument && !is_partial_write(p, o) && storage_size(o->tensor) > COUNTER_BYTES;
    bool is_state = is_models || (!storage->is_made_here && !p->in_function);
    call->changes_state |= is_state || storage->is_saved;
    int status = forget_saves_of(call, o->storage);
    if (status == 0 && call->may_rerun && is_state)
        status = take_nothing(
            METHOD(call, before_write, o->tensor, storage->is_argument ? Py_True : Py_False));
    if (status < 0 || !o->weight) return status;
    call->storages.at[o->storage].is_rewritten = true;
    return weight_prepare_for_write(call, o->weight);
}

static int update_statistics(dispatched *p, operand *found) {
    Call *call = p->call;
    found->is_written = true;
    bool had_opaque = call->has_opaque;
    int status = note_write(p, found);
    if (status == 0 && !found->weight && call->storages.at[found->storage].value != RECOUP_NONE)
        status = operand_overwrite(call, found, RECOUP_WRITES);
    call->has_opaque = had_opaque;
    operand_clear(found);
    return status;
}

static int gather_tensor(dispatched *p, PyObject *tensor, Py_ssize_t position, PyObject *keyword,
                         Py_ssize_t item) {
    Call *call = p->call;
    if (!RC_RESERVE(call->operands, call->operands.count + 1)) {
        PyErr_NoMemory();
        return -1;
    }
    operand *found = &call->operands.at[call->operands.count];
    int read = operand_read(call, tensor, found);
    if (read <= 0) {
        p->replayable = false;
        return read;
    }
    if (has_bit(p->skipped, position)) return update_statistics(p, found);
    call->operands.count++;
    found->position = (int32_t)position;
    found->keyword = Py_XNewRef(keyword);
    found->item = (int32_t)item;
    int written = keyword ? PySet_Contains(p->info->written_keywords, keyword)
                          : has_bit(p->info->written, position);
    found->is_written = written > 0;
    return written < 0 ? -1 : 0;
}

static int gather_argument(dispatched *p, PyObject *argument, Py_ssize_t position,
                           PyObject *keyword, bool nested) {
    if (is_tensor(argument)) return gather_tensor(p, argument, position, keyword, RECOUP_NONE);
    bool is_list = PyList_Check(argument);
    if (!is_list && !PyTuple_Check(argument)) return 0;
    Py_ssize_t count = is_list ? PyList_Size(argument) : PyTuple_Size(argument);
    for (Py_ssize_t i = 0; i < count; i++) {
        PyObject *item = is_list ? PyList_GetItem(argument, i) : PyTuple_GetItem(argument, i);
        if (PyLong_CheckExact(item)) continue;
        size_t before = p->call->operands.count;
        int status = is_tensor(item) ? gather_tensor(p, item, position, keyword, i)
                                     : gather_argument(p, item, position, keyword, true);
        if (status < 0) return -1;
        if (nested && p->call->operands.count > before) p->replayable = false;
    }
    return 0;
}

static int gather(dispatched *p) {
    Py_ssize_t count = PyTuple_Size(p->args);
    if (p->info->statistics && p->info->training < count &&
        PyTuple_GetItem(p->args, p->info->training) == Py_True)
        p->skipped = p->info->statistics;
    for (Py_ssize_t i = 0; i < count; i++)
        if (gather_argument(p, PyTuple_GetItem(p->args, i), i, NULL, false) < 0) return -1;
    PyObject *keyword = NULL;
    PyObject *argument = NULL;
    for (Py_ssize_t next = 0; p->kwargs && PyDict_Next(p->kwargs, &next, &keyword, &argument);)
        if (gather_argument(p, argument, RECOUP_NONE, keyword, false) < 0) return -1;
    return 0;
}

/* Settles whether the operation can be replayed, before anything is held for it. */
static int vet(dispatched *p) {
    Call *call = p->call;
    int written = 0;
    for (size_t i = p->first; i < call->operands.count; i++) {
        operand *o = &call->operands.at[i];
        const storage_info *storage = &call->storages.at[o->storage];
        if (o->weight && o->weight->is_too_large_to_copy) p->replayable = false;
        /* A replay can read a copy of a small array, which only numpy could have filled. */
        o->needs_copy = p->replayable && storage->is_adopted && !o->is_written &&
                        geometry_span_bytes(&o->view) <= SMALL_ARRAY_BYTES;
        if ((storage->is_exposed && !o->needs_copy) ||
            (o->is_written && (o->weight || o->keyword || written++)))
            p->replayable = false;
        if (o->is_written && note_write(p, o) < 0) return -1;
        if (p->in_function && !(p->info->traits & IS_DECLARED) && operand_expose(call, o) < 0)
            return -1;
    }
    return 0;
}

/* A foreach operator bumps the version counter once for each view of a storage that it is given. */
static void count_further_write(const dispatched *p, const operand *latest) {
    long long version = tensor_version(latest->tensor);
    for (const operand *o = &p->call->operands.at[p->first]; o <= latest; o++)
        version += o->is_written && o->storage == latest->storage;
    storage_info *storage = &p->call->storages.at[latest->storage];
    storage->version = RC_MAX(storage->version, version);
}

static int list_inputs(dispatched *p) {
    Call *call = p->call;
    size_t end = call->operands.count;
    for (size_t i = p->first; i < end; i++)
        if (operand_resolve(call, &call->operands.at[i], p->replayable) < 0) return -1;
    if (!RC_RESERVE(call->inputs, end - p->first)) {
        PyErr_NoMemory();
        return -1;
    }
    call->inputs.count = 0;
    call->position = rc_mix(call->position, p->info->name);
    for (size_t i = p->first; i < end; i++) {
        operand *o = &call->operands.at[i];
        call->position = rc_mix(call->position, (uintptr_t)o->view.dtype);
        if (o->weight) {
            /* Under autocast, a product's weight is read by a cast. */
            bool is_matrix =
                (p->info->kind != RECOUP_OP_OTHER || (p->info->traits & TAKES_DTYPE)) &&
                PyTuple_Size(o->view.size) > 1;
            if (p->replayable && weight_note_replayed_from(call, o->weight, is_matrix) < 0)
                return -1;
            continue;
        }
        if (!o->needs_copy) o->value = call->storages.at[o->storage].value;
        call->position = rc_mix(call->position, o->value);
        if (p->replayable && !o->needs_copy) operand_note_read(call, o);
        size_t place = 0;
        while (place < call->inputs.count && call->inputs.at[place].value != o->value) place++;
        recoup_input *input = &call->inputs.at[place];
        if (place == call->inputs.count)
            call->inputs.at[call->inputs.count++] = (recoup_input){.value = o->value, .tensor = o};
        int needs_grad = take_truth(PyObject_GetAttr(o->tensor, NAME(requires_grad)));
        if (needs_grad < 0) return -1;
        input->needs_grad |= needs_grad > 0;
        if (!o->is_written) continue;
        if (input->access == RECOUP_WRITES) count_further_write(p, o);
        *input = (recoup_input){o->value, o, RECOUP_WRITES, input->needs_grad};
    }
    return 0;
}

static int announce(dispatched *p, bool *wanted) {
    Call *call = p->call;
    *wanted = p->replayable;
    if (ledger_enter(call->ledger) < 0) return -1;
    return ledger_leave(call->ledger,
                        recoup_tape_before(call->tape, p->info->name, p->info->kind,
                                           call->inputs.at, call->inputs.count, wanted, &p->op));
}

static double count_flops(const dispatched *p, const geometry *result) {
    const Call *call = p->call;
    if (p->forward) return p->flops_per_element * geometry_elements(result);
    if (p->info->sized_by < 0 || p->first == call->operands.count) return 0;
    for (size_t i = p->first; i < call->operands.count; i++) {
        const geometry *view = &call->operands.at[i].view;
        if (call->operands.at[i].position != p->info->sized_by) continue;
        double extent = geometry_extent(view, p->info->along);
        if (p->info->kind == RECOUP_OP_ATTENTION)
            return 4 * geometry_elements(&call->operands.at[p->first].view) * extent;
        if (p->info->kind == RECOUP_OP_CONVOLUTION)
            extent = geometry_elements(view) / RC_MAX(extent, 1);
        return 2 * geometry_elements(result) * extent;
    }
    return 0;
}

/* Appends an operand for each new storage among the results; its `position` is its index in
 * `tensors`. */
static int gather_results(Call *call, PyObject *tensors) {
    for (Py_ssize_t i = 0; i < PyList_Size(tensors); i++) {
        PyObject *tensor = PyList_GetItem(tensors, i);
        operand made = {.tensor = tensor, .position = (int32_t)i, .value = RECOUP_NONE};
        int is_plain = tensor_is_plain(tensor);
        if (is_plain < 0) return -1;
        if (!is_plain) continue;
        bool is_new = false;
        made.storage = storage_find(call, tensor, &is_new);
        if (made.storage >= 0 && !is_new) continue; /* an alias, whatever the schema says */
        if (made.storage < 0 || geometry_read(tensor, &made.view) < 0) {
            if (!PyErr_ExceptionMatches(PyExc_RuntimeError)) return -1;
            PyErr_Clear();
            continue;
        }
        call->storages.at[made.storage].is_made_here = true;
        if (RC_PUSH(call->operands, made)) continue;
        operand_clear(&made);
        PyErr_NoMemory();
        return -1;
    }
    return 0;
}

static int list_outputs(dispatched *p, size_t first_result) {
    Call *call = p->call;
    call->outputs.count = 0;
    for (size_t i = p->first; i < call->operands.count; i++) {
        operand *o = &call->operands.at[i];
        if (i < first_result && (!o->is_written || o->weight)) continue;
        bool listed = false;
        for (size_t j = 0; i < first_result && j < call->outputs.count; j++)
            listed |= call->outputs.at[j].replaces == o->value;
        if (listed) continue;
        recoup_output output = {.tensor = o,
                                .bytes = storage_bytes(call, o->tensor),
                                .replaces = o->value,
                                .opaque = !p->replayable};
        if (output.bytes < 0) return -1;
        if (!RC_PUSH(call->outputs, output)) {
            PyErr_NoMemory();
            return -1;
        }
    }
    return 0;
}

static int note_outputs(dispatched *p, PyObject *sums) {
    Call *call = p->call;
    bool is_blank = (p->info->traits & LEAVES_BLANK) && p->replayable;
    for (size_t i = 0; i < call->outputs.count; i++) {
        const recoup_output *output = &call->outputs.at[i];
        const operand *o = output->tensor;
        value_info info = {.storage = o->storage,
                           .result = o->is_written ? RECOUP_NONE : o->position,
                           .view = geometry_share(&o->view),
                           .is_opaque = output->opaque,
                           .is_reusable = output->reusable,
                           .is_blank = is_blank,
                           .is_incomplete = audit_is_incomplete(p, o, is_blank)};
        info.must_match = p->forward ? !is_only_saved(p, o) : p->must_match && !info.is_incomplete;
        PyObject *sum = sums == Py_None ? Py_None : PyList_GetItem(sums, (Py_ssize_t)i);
        if (sum != Py_None) info.checksum = Py_NewRef(sum);
        if (value_add(call, output->value, info) < 0 ||
            value_observe(call, output->value, p->info->function, &o->view) < 0)
            return -1;
    }
    return 0;
}

static int report(dispatched *p, PyObject *tensors) {
    Call *call = p->call;
    size_t first_result = call->operands.count;
    if (gather_results(call, tensors) < 0 || list_outputs(p, first_result) < 0) return -1;
    double flops = first_result < call->operands.count
                       ? count_flops(p, &call->operands.at[first_result].view)
                       : 0;
    int varies = audit_after(p);
    if (varies < 0) return -1;
    PyObject *sums = NULL;
    /* An audit's verdict is needed now. Other checksums can wait until the clock has stopped. */
    if (p->key && !(sums = audit_outputs(p))) return -1;
    /* Running such an operation again would not give the same result, so the result is kept. */
    bool is_final = is_collective(p->info) || (p->info->traits & USES_ATOMICS);
    call->communicates |= is_collective(p->info);
    call->has_atomics |= (p->info->traits & USES_ATOMICS) != 0;
    bool is_reusable = p->heavy_number >= 0 && p->replayable && p->runner == p->info->callable &&
                       call->operands.count - first_result == call->outputs.count &&
                       call->outputs.count == (size_t)PyList_Size(tensors);
    for (size_t i = 0; i < call->outputs.count; i++) {
        recoup_output *output = &call->outputs.at[i];
        output->reusable = is_reusable;
        output->opaque |= varies || has_bit(p->opaque, (Py_ssize_t)RC_MIN(i, (size_t)63));
        if (output->replaces != RECOUP_NONE)
            output->opaque |= call->values.at[output->replaces].is_opaque;
        bool is_seed = is_only_saved(p, output->tensor) && output->bytes <= COUNTER_BYTES;
        call->has_opaque |= output->opaque && !is_final && !is_seed;
    }
    int status = ledger_enter(call->ledger);
    if (status == 0)
        status = ledger_leave(call->ledger, recoup_tape_after(call->tape, flops, call->outputs.at,
                                                              call->outputs.count));
    if (status == 0 && !sums && !(sums = audit_outputs(p))) status = -1;
    if (status == 0) status = note_outputs(p, sums);
    Py_XDECREF(sums);
    operands_truncate(&call->operands, first_result);
    return status;
}

/* Replaces the operand's tensor with None in the kept arguments. A list is copied before it is
 * changed. */
static int blank_out(const dispatched *p, operation *kept, const operand *o) {
    PyObject *holder = o->keyword ? PyDict_GetItem(kept->kwargs, o->keyword)
                                  : PyList_GetItem(kept->args, o->position);
    PyObject *original =
        o->keyword ? PyDict_GetItem(p->kwargs, o->keyword) : PyTuple_GetItem(p->args, o->position);
    if (o->item != RECOUP_NONE && holder != original)
        return PyList_SetItem(holder, o->item, Py_NewRef(Py_None));
    PyObject *blank = o->item == RECOUP_NONE ? Py_NewRef(Py_None) : PySequence_List(original);
    if (!blank) return -1;
    if (o->item != RECOUP_NONE) PyList_SetItem(blank, o->item, Py_NewRef(Py_None));
    if (!o->keyword) return PyList_SetItem(kept->args, o->position, blank);
    int status = PyDict_SetItem(kept->kwargs, o->keyword, blank);
    Py_DECREF(blank);
    return status;
}

static int keep_for_replay(dispatched *p) {
    Call *call = p->call;
    if (!RC_RESERVE(call->operations, (size_t)p->op + 1)) {
        PyErr_NoMemory();
        return -1;
    }
    call->operations.count = (size_t)p->op + 1;
    operation *kept = &call->operations.at[p->op];
    *kept = (operation){.info = p->info,
                        .runner = Py_NewRef(p->runner),
                        .args = replay_arguments(p),
                        .first_operand = p->first,
                        .operand_count = call->operands.count - p->first};
    /* A factory reads the default dtype, which may have changed by the time of the replay. */
    bool fixes_dtype =
        (p->info->traits & TAKES_DTYPE) && !kept->operand_count && call->outputs.count;
    if (kept->args && (p->kwargs || fixes_dtype))
        kept->kwargs = p->kwargs ? PyDict_Copy(p->kwargs) : PyDict_New();
    if (PyErr_Occurred()) return -1;
    if (fixes_dtype && PyDict_SetItem(kept->kwargs, NAME(dtype),
                                      call->values.at[call->outputs.at[0].value].view.dtype) < 0)
        return -1;
    for (size_t i = p->first; i < call->operands.count; i++) {
        const operand *o = &call->operands.at[i];
        if (blank_out(p, kept, o) < 0) return -1;
    }
    hide_from_collector(kept->args);
    if (call->verifies && !(kept->source_line = METHOD0(call, source_line))) return -1;
    p->first = call->operands.count;
    return 0;
}

/* For an operation that goes on no tape. */
static PyObject *run_unrecorded(const dispatched *p) {
    return p->forward ? PyObject_CallNoArgs(p->forward)
                      : PyObject_Call(p->info->callable, p->args, p->kwargs);
}

static PyObject *run(const dispatched *p) {
    attempt work = {.ledger = p->call->ledger,
                    .function = p->forward ? p->forward : p->info->callable,
                    .args = p->forward ? NULL : p->args,
                    .kwargs = p->kwargs,
                    .rewinder = p->runner == p->info->callable ? NULL : p->runner};
    PyObject *draw = may_draw(p) ? PyObject_GetAttr(p->runner, NAME(draw)) : NULL;
    if (may_draw(p) && !(work.function = draw)) return NULL;
    PyObject *result = retry_operator(p->info, &work);
    Py_XDECREF(draw);
    return p->replayable ? clear_if_blank(p->call, p->info, result) : result;
}

static int prepare(dispatched *p, bool *wanted) {
    Call *call = p->call;
    int outside = take_truth(PyObject_CallNoArgs(TORCH(outside_function)));
    if (outside < 0) return -1;
    p->in_function = !outside;
    p->replayable = (p->info->traits & (outside ? IS_REPEATABLE : IS_DECLARED)) != 0;
    p->heavy_number = reuse_number(call, p->info, p->args);
    if (p->heavy_number < RECOUP_NONE || gather(p) < 0) return -1;
    if (needs_cache(p)) {
        call_give_up_tape(call);
        return 0;
    }
    if (vet(p) < 0 || list_inputs(p) < 0) return -1;
    if (!p->runner) p->runner = runner_of(call, p->info, p->args, p->kwargs);
    if (!p->runner || audit_before(p) < 0 || announce(p, wanted) < 0) return -1;
    for (size_t i = 0; p->replayable && i < call->inputs.count; i++)
        call->values.at[call->inputs.at[i].value].is_read = true;
    return 0;
}

/* The user's code may catch the error and go on, with whatever the operation left in its
 * arguments. */
static void report_failure(dispatched *p) {
    pending_error pending = error_set_aside();
    p->replayable = false;
    Py_CLEAR(p->key);
    PyObject *nothing = PyList_New(0);
    if (nothing) (void)report(p, nothing);
    Py_XDECREF(nothing);
    error_take_back(pending);
}

/* An autograd.Function has overwritten these tensors, so their earlier values can only be
 * replayed. */
static int note_past_writes(Call *call, PyObject *tensors) {
    for (Py_ssize_t i = 0; i < PyList_Size(tensors); i++) {
        operand found;
        int status = operand_read(call, PyList_GetItem(tensors, i), &found);
        if (status > 0 && !found.weight) {
            storage_info *storage = &call->storages.at[found.storage];
            storage->version = RC_MAX(storage->version, tensor_version(found.tensor));
            call->has_effects |= !storage->is_made_here; /* a re-run would write to it again */
            status = operand_overwrite(call, &found, RECOUP_WROTE);
        }
        operand_clear(&found);
        if (status < 0) return -1;
    }
    return 0;
}

static PyObject *run_and_report(dispatched *p, bool wanted) {
    Call *call = p->call;
    PyObject *result = run(p);
    if (!result) report_failure(p);
    PyObject *written = result && p->forward ? PyTuple_GetItem(result, 2) : NULL;
    if (written) p->returned_count = PyList_Size(PyTuple_GetItem(result, 0));
    if (written && PyList_Size(written)) p->replayable = false;
    int32_t holds = call->hold_count;
    PyObject *tensors = result ? PyList_New(0) : NULL;
    if (!tensors || flatten_result(result, tensors) < 0 || report(p, tensors) < 0 ||
        (wanted && keep_for_replay(p) < 0) || (written && note_past_writes(call, written) < 0))
        Py_CLEAR(result);
    if (result && call->hold_count != holds && call->outputs.count &&
        call->outputs.at[0].reusable && reuse_note(call, p->heavy_number, p->args, result) < 0)
        Py_CLEAR(result);
    Py_XDECREF(tensors);
    return result;
}

static PyObject *record(dispatched *p) {
    Call *call = p->call;
    bool wanted = false;
    PyObject *result = NULL;
    call->in_handler = true;
    if (prepare(p, &wanted) == 0)
        result = call->falls_back ? run_unrecorded(p) : run_and_report(p, wanted);
    call->in_handler = false;
    operands_truncate(&call->operands, p->first);
    Py_XDECREF(p->runner);
    Py_XDECREF(p->key);
    Py_XDECREF(p->audited);
    return result;
}

/* A view is not recorded: whatever reads it notes its geometry. */
static int note_view(const dispatched *p) {
    PyObject *viewed = PyTuple_Size(p->args) ? PyTuple_GetItem(p->args, 0) : Py_None;
    if (!(p->info->traits & (BUMPS_VERSION | ADOPTS_MEMORY)) || !is_tensor(viewed)) return 0;
    bool is_new = false;
    int32_t storage = storage_find(p->call, viewed, &is_new);
    if (storage < 0) {
        if (!PyErr_ExceptionMatches(PyExc_RuntimeError)) return -1;
        PyErr_Clear();
        return 0;
    }
    storage_info *info = &p->call->storages.at[storage];
    if (p->info->traits & ADOPTS_MEMORY) {
        int is_foreign = take_truth(CALL(TORCH(is_foreign), viewed));
        info->is_exposed |= is_foreign > 0;
        info->is_adopted |= is_foreign > 0;
        p->call->changes_state |= is_foreign > 0; /* numpy may have drawn it from a generator */
        info->is_made_here |= is_foreign == 0 && is_new;
        return is_foreign < 0 ? -1 : 0;
    }
    long long version = tensor_version(viewed) + 1;
    info->version = RC_MAX(info->version, version);
    return 0;
}

PyObject *call_dispatch(Call *call, const operator_info *info, PyObject *args, PyObject *kwargs) {
    dispatched p = {
        .call = call, .info = info, .args = args, .kwargs = kwargs, .first = call->operands.count};
    if (call->is_rerunning) return reuse_in_rerun(call, info, args, kwargs);
    if (call->is_compiled && call->is_recording && !call->aside)
        return reuse_in_compiled(call, info, args, kwargs);
    if (!call_takes_operations(call)) return run_unrecorded(&p);
    if (!(info->traits & IS_VIEW)) return record(&p);
    return note_view(&p) == 0 ? run_unrecorded(&p) : NULL;
}

PyObject *call_function(Call *call, const operator_info *info, PyObject *forward, PyObject *runner,
                        PyObject *tensors, double flops_per_element) {
    if (!call_takes_operations(call)) return PyObject_CallNoArgs(forward);
    dispatched p = {.call = call,
                    .info = info,
                    .args = tensors,
                    .first = call->operands.count,
                    .runner = Py_NewRef(runner),
                    .forward = forward,
                    .flops_per_element = flops_per_element};
    return record(&p);
}
