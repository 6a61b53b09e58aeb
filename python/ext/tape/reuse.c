#include "ext/tape/reuse.h"

#include "ext/tape/retry.h"

/* A matmul with a smaller inner dimension, such as a LoRA adapter's, is as quick as a copy. */
enum { LEAST_TERMS = 64, FAILED = -2 };

/* How many terms each element of the result sums over; negative on an error. */
static double count_terms(const operator_info *info, PyObject *args) {
    if (info->sized_by < 0 || info->sized_by >= PyTuple_Size(args)) return 0;
    geometry view = {.size = PyObject_GetAttr(PyTuple_GetItem(args, info->sized_by), NAME(shape))};
    if (!view.size) return -1;
    double terms = geometry_extent(&view, info->along);
    if (info->kind == RECOUP_OP_CONVOLUTION) terms = geometry_elements(&view) / RC_MAX(terms, 1);
    geometry_clear(&view);
    return terms;
}

int32_t reuse_number(Call *call, const operator_info *info, PyObject *args) {
    if (info->sized_by < 0 || (info->written & 1U)) return RECOUP_NONE;
    double terms = info->kind == RECOUP_OP_ATTENTION ? LEAST_TERMS : count_terms(info, args);
    if (terms < LEAST_TERMS) return terms < 0 ? FAILED : RECOUP_NONE;
    /* Operations inside an autograd.Function are not numbered, as a tape records it whole. Compiled
     * code is the exception, since it always runs inside a Function. */
    int counts = call->is_compiled ? 1 : take_truth(PyObject_CallNoArgs(TORCH(outside_function)));
    if (counts <= 0) return counts < 0 ? FAILED : RECOUP_NONE;
    return call->heavy_count++;
}

int reuse_note(Call *call, int32_t number, PyObject *args, PyObject *result) {
    if (!call->may_rerun) return 0;
    PyObject *first = PyLong_FromLong(call->outputs.at[0].value);
    PyObject *place = first ? PyLong_FromLong(number) : NULL;
    call->aside++;
    int status = place ? take_nothing(METHOD(call, note_reusable, place, first, args, result)) : -1;
    call->aside--;
    Py_XDECREF(place);
    Py_XDECREF(first);
    return status;
}

/* Compiled code overwrites its buffers without the dispatcher, so a result that the plan holds has
 * to be copied. */
static int list_copies(Call *call, PyObject *tensors) {
    size_t count = (size_t)PyList_Size(tensors);
    if (!RC_RESERVE(call->operands, call->operands.count + count) ||
        !RC_RESERVE(call->outputs, count)) {
        PyErr_NoMemory();
        return -1;
    }
    for (size_t i = 0; i < count; i++) {
        operand *made = &call->operands.at[call->operands.count++];
        *made = (operand){.tensor = PyList_GetItem(tensors, (Py_ssize_t)i)};
        if (geometry_read(made->tensor, &made->view) < 0 || operand_turn_into_copy(made) < 0)
            return -1;
        long long bytes = storage_bytes(call, made->tensor);
        if (bytes < 0) return -1;
        call->outputs.at[call->outputs.count++] =
            (recoup_output){.tensor = made,
                            .bytes = RC_MIN(bytes, range_of(&made->view).until),
                            .replaces = RECOUP_NONE,
                            .opaque = true,
                            .reusable = true};
    }
    return 0;
}

static int report(Call *call, const operator_info *info, PyObject *args, PyObject *result) {
    size_t first = call->operands.count;
    call->outputs.count = 0;
    PyObject *tensors = PyList_New(0);
    int status = tensors ? flatten_result(result, tensors) : -1;
    if (status == 0) status = list_copies(call, tensors);
    double flops = 0;
    if (status == 0 && call->outputs.count)
        flops = (info->kind == RECOUP_OP_ATTENTION ? 4 : 2) * count_terms(info, args) *
                geometry_elements(&call->operands.at[first].view);
    if (status == 0) status = PyErr_Occurred() ? -1 : ledger_enter(call->ledger);
    if (status == 0)
        status = ledger_leave(call->ledger, recoup_tape_after(call->tape, flops, call->outputs.at,
                                                              call->outputs.count));
    for (size_t i = 0; status == 0 && i < call->outputs.count; i++) {
        const geometry *view = &call->operands.at[first + i].view;
        recoup_id value = call->outputs.at[i].value;
        status = value_add(call, value,
                           (value_info){.storage = RECOUP_NONE,
                                        .view = geometry_share(view),
                                        .is_opaque = true,
                                        .is_reusable = true});
        if (status == 0) status = value_observe(call, value, info->function, view);
    }
    operands_truncate(&call->operands, first);
    Py_XDECREF(tensors);
    return status;
}

/* `drawing` is NULL unless the operation draws random numbers. A re-run cannot skip such an
 * operation, as all later random numbers would change. */
static PyObject *record_heavy(Call *call, const operator_info *info, PyObject *args,
                              PyObject *kwargs, int32_t number, PyObject *drawing) {
    bool replayable = false;
    recoup_id op = RECOUP_NONE;
    if (ledger_enter(call->ledger) < 0 ||
        ledger_leave(call->ledger, recoup_tape_before(call->tape, info->name, info->kind, NULL, 0,
                                                      &replayable, &op)) < 0)
        return NULL;
    attempt work = {call->ledger, info->callable, args, kwargs, drawing};
    PyObject *result = retry_operator(info, &work);
    int32_t holds = call->hold_count;
    if (result && (report(call, info, args, drawing ? Py_None : result) < 0 ||
                   (call->hold_count != holds && reuse_note(call, number, args, result) < 0)))
        Py_CLEAR(result);
    return result;
}

PyObject *reuse_in_compiled(Call *call, const operator_info *info, PyObject *args,
                            PyObject *kwargs) {
    call->communicates |= is_collective(info);
    int32_t number = reuse_number(call, info, args);
    if (number == FAILED) return NULL;
    if (number == RECOUP_NONE) return PyObject_Call(info->callable, args, kwargs);
    PyObject *runner = runner_of(call, info, args, kwargs);
    if (!runner) return NULL;
    PyObject *result =
        record_heavy(call, info, args, kwargs, number, runner == info->callable ? NULL : runner);
    Py_DECREF(runner);
    return result;
}

PyObject *reuse_in_rerun(Call *call, const operator_info *info, PyObject *args, PyObject *kwargs) {
    int32_t number = call->handed ? reuse_number(call, info, args) : RECOUP_NONE;
    if (number == FAILED) return NULL;
    if (number != RECOUP_NONE) {
        PyObject *place = PyLong_FromLong(number);
        PyObject *result =
            place ? METHOD(call, reuse, place, call->handed, args, kwargs ? kwargs : Py_None)
                  : NULL;
        Py_XDECREF(place);
        if (result != Py_None) return result;
        Py_DECREF(result);
    }
    return PyObject_Call(info->callable, args, kwargs);
}
