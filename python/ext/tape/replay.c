/* Runs a recorded operation, or a whole block, again, and checks what comes out. */
#include "ext/tape/call.h"

static buffer *buffer_of(const recoup_replay *replay, recoup_id value) {
    int32_t place = 0;
    while (replay->inputs[place] != value) place++;
    return replay->input_buffers[place];
}

static bool is_expendable(const recoup_replay *replay, recoup_id value) {
    for (int32_t place = 0; place < replay->input_count; place++)
        if (replay->inputs[place] == value) return replay->expendable[place];
    return false;
}

/* Consumes `tensor`. Lists are copied before they are filled, so the recorded arguments hold no
 * tensors. */
static int fill_in(const operation *op, const operand *o, PyObject *tensor, PyObject *args,
                   PyObject *kwargs) {
    if (!tensor) return -1;
    PyObject *filling = tensor;
    if (o->item != RECOUP_NONE) {
        PyObject *list =
            o->keyword ? PyDict_GetItem(kwargs, o->keyword) : PyTuple_GetItem(args, o->position);
        PyObject *blank = o->keyword ? PyDict_GetItem(op->kwargs, o->keyword)
                                     : PyList_GetItem(op->args, o->position);
        if (list != blank) return PyList_SetItem(list, o->item, tensor);
        filling = PySequence_List(blank);
        if (!filling) {
            Py_DECREF(tensor);
            return -1;
        }
        PyList_SetItem(filling, o->item, tensor);
    }
    if (!o->keyword) return PyTuple_SetItem(args, o->position, filling);
    int status = PyDict_SetItem(kwargs, o->keyword, filling);
    Py_DECREF(filling);
    return status;
}

/* Returns the operator's result. `*written` is the view that it wrote to, if any. */
static PyObject *run_operation(Call *call, const operation *op, const recoup_replay *replay,
                               PyObject **written) {
    const operand *operands = call->operands.at + op->first_operand;
    recoup_id copied = RECOUP_NONE;
    buffer *copy = NULL;
    for (size_t i = 0; i < op->operand_count && !copy; i++) {
        if (!operands[i].is_written || is_expendable(replay, operands[i].value)) continue;
        copied = operands[i].value;
        if (!(copy = buffer_copy(buffer_of(replay, copied)))) return NULL;
    }
    PyObject *args = PyList_AsTuple(op->args);
    PyObject *kwargs = args && op->kwargs ? PyDict_Copy(op->kwargs) : NULL;
    int status = args && (kwargs || !op->kwargs) ? 0 : -1;
    for (size_t i = 0; i < op->operand_count && status == 0; i++) {
        const operand *o = &operands[i];
        PyObject *tensor =
            o->weight
                ? weight_for_replay(call, o->weight, &o->view)
                : buffer_view_for_replay(
                      copy && o->value == copied ? copy : buffer_of(replay, o->value), &o->view);
        if (o->is_written) *written = Py_XNewRef(tensor);
        status = fill_in(op, o, tensor, args, kwargs);
    }
    PyObject *result = status == 0 ? PyObject_Call(op->runner, args, kwargs) : NULL;
    Py_XDECREF(args);
    Py_XDECREF(kwargs);
    if (copy) buffer_free(copy);
    return result;
}

static PyObject *describe_view(const geometry *view) {
    return Py_BuildValue("OOO", view->dtype, view->size, view->stride);
}

static int check_result(Call *call, const operation *op, const value_info *value,
                        PyObject *tensor) {
    geometry view;
    if (geometry_read(tensor, &view) < 0) return -1;
    int differs = !geometry_equal(&view, &value->view);
    if (!differs && value->checksum &&
        (value->must_match || (call->verifies && !value->is_incomplete))) {
        const char *what = op->info->traits & IS_FUNCTION ? "changed function" : "changed replay";
        int same =
            checksums_match(call, value->checksum, checksum_of_range(call, tensor, WHOLE_STORAGE),
                            value->must_match ? what : NULL);
        differs = same < 0 ? -1 : !same;
    }
    if (differs > 0)
        differs = call_fail(call, "mismatch",
                            Py_BuildValue("OONN", op->info->function,
                                          op->source_line ? op->source_line : Py_None,
                                          describe_view(&value->view), describe_view(&view)));
    geometry_clear(&view);
    return differs;
}

static int take_results(Call *call, const operation *op, const recoup_replay *replay,
                        PyObject *tensors, PyObject *written) {
    for (int32_t i = 0; i < replay->output_count; i++) {
        const value_info *value = &call->values.at[replay->outputs[i]];
        if (value->is_opaque) continue;
        PyObject *tensor =
            value->result == RECOUP_NONE ? written : PyList_GetItem(tensors, value->result);
        if (!tensor || check_result(call, op, value, tensor) < 0) return -1;
        replay->output_buffers[i] = buffer_new(call, Py_NewRef(tensor), &value->view);
        if (!replay->output_buffers[i]) return -1;
    }
    return 0;
}

void call_end_replays(Call *call) {
    while (call->guard_count) guard_leave(call->guards[--call->guard_count]);
}

/* Under these guards, operators run as they did below autograd in forward. */
static int enter_guards(Call *call) {
    if (call->guard_count) return 0;
    PyObject *factories = METHOD0(call, replay_guards);
    size_t count = factories ? (size_t)PyTuple_Size(factories) : 0;
    while (call->guard_count < RC_MIN(count, sizeof call->guards / sizeof *call->guards)) {
        PyObject *guard = guard_enter(PyTuple_GetItem(factories, (Py_ssize_t)call->guard_count));
        if (!guard) break;
        call->guards[call->guard_count++] = guard;
    }
    Py_XDECREF(factories);
    if (!PyErr_Occurred()) return 0;
    call_end_replays(call);
    return -1;
}

static int replay_operation(Call *call, const recoup_replay *replay) {
    if ((size_t)replay->op >= call->operations.count || !call->operations.at[replay->op].args) {
        PyErr_SetString(TORCH(RecoupError), "an operation that a replay needs was not recorded");
        return -1;
    }
    if (enter_guards(call) < 0) return -1;
    const operation *op = &call->operations.at[replay->op];
    PyObject *written = NULL;
    PyObject *result = clear_if_blank(call, op->info, run_operation(call, op, replay, &written));
    PyObject *tensors = result ? PyList_New(0) : NULL;
    int status = tensors ? flatten_result(result, tensors) : -1;
    if (status == 0) status = take_results(call, op, replay, tensors, written);
    Py_XDECREF(tensors);
    Py_XDECREF(result);
    Py_XDECREF(written);
    return status;
}

static PyObject *rebuild_arguments(Call *call, const recoup_replay *replay) {
    PyObject *tensors = PyList_New((Py_ssize_t)call->arguments.count);
    for (size_t i = 0; tensors && i < call->arguments.count; i++) {
        const operand *o = &call->arguments.at[i];
        PyObject *tensor = o->weight ? weight_for_replay(call, o->weight, &o->view)
                                     : buffer_view(buffer_of(replay, o->value), &o->view);
        if (!tensor || PyList_SetItem(tensors, (Py_ssize_t)i, tensor) < 0) Py_CLEAR(tensors);
    }
    return tensors;
}

static int take_saved(Call *call, const recoup_replay *replay, const saved_info *save,
                      PyObject *tensor) {
    recoup_id value = call->storages.at[save->storage].value;
    int32_t place = 0;
    while (place < replay->output_count && replay->outputs[place] != value) place++;
    if (place == replay->output_count) return 0;
    geometry view;
    if (geometry_read(tensor, &view) < 0) return -1;
    int status = 0;
    if (!geometry_equal(&view, &save->view))
        status = call_fail(call, "rerun",
                           Py_BuildValue("NN", describe_view(&save->view), describe_view(&view)));
    else if (!replay->output_buffers[place] &&
             !(replay->output_buffers[place] = buffer_new(call, Py_NewRef(tensor), &view)))
        status = -1;
    geometry_clear(&view);
    return status;
}

static PyObject *list_handed(Call *call, const recoup_replay *replay) {
    PyObject *handed = PyDict_New();
    for (int32_t i = 0; handed && i < replay->input_count; i++) {
        const value_info *value = &call->values.at[replay->inputs[i]];
        if (!value->is_reusable) continue;
        PyObject *id = PyLong_FromLong(replay->inputs[i]);
        PyObject *tensor = id ? buffer_view(replay->input_buffers[i], &value->view) : NULL;
        if (!tensor || PyDict_SetItem(handed, id, tensor) < 0) Py_CLEAR(handed);
        Py_XDECREF(tensor);
        Py_XDECREF(id);
    }
    return handed;
}

static int rerun_block(Call *call, const recoup_replay *replay) {
    call_end_replays(call); /* shedding can turn a restore into a re-run halfway */
    PyObject *arguments = rebuild_arguments(call, replay);
    PyObject *handed = arguments ? list_handed(call, replay) : NULL;
    call->handed = handed && PyDict_Size(handed) ? handed : NULL;
    PyObject *leaves = handed ? METHOD(call, rerun, arguments) : NULL;
    call->handed = NULL;
    Py_XDECREF(handed);
    int status = leaves ? 0 : -1;
    for (size_t i = 0; status == 0 && i < call->saves.count; i++) {
        PyObject *tensor = PyList_GetItem(leaves, call->saves.at[i].leaf);
        status = tensor ? take_saved(call, replay, &call->saves.at[i], tensor) : -1;
    }
    /* An argument that may have been written to is a new value, which may be held only for
     * `fall_back`, and so not be among the saved tensors. */
    for (size_t i = 0; status == 0 && i < call->arguments.count; i++) {
        const operand *o = &call->arguments.at[i];
        saved_info kept = {o->view, o->storage, RECOUP_NONE};
        if (!o->weight && call->storages.at[o->storage].value != o->value)
            status = take_saved(call, replay, &kept, PyList_GetItem(arguments, (Py_ssize_t)i));
    }
    Py_XDECREF(leaves);
    Py_XDECREF(arguments);
    return status;
}

bool call_replay(void *context, const recoup_replay *replay) {
    Call *call = context;
    call->aside++;
    int status =
        replay->op == RECOUP_RERUN ? rerun_block(call, replay) : replay_operation(call, replay);
    call->aside--;
    if (status < 0) ledger_stash_error(call->ledger);
    return status == 0;
}
