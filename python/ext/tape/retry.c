#include "ext/tape/retry.h"

#include "ext/base/keys.h"
#include "ext/tape/outside.h"

static _Thread_local int operator_depth;

bool retry_is_inside_operator(void) { return operator_depth > 0; }

static PyObject *try_once(const attempt *work) {
    return work->args ? PyObject_Call(work->function, work->args, work->kwargs)
                      : PyObject_CallNoArgs(work->function);
}

static bool recovers(const attempt *work) {
    bool has_room = work->ledger ? ledger_sheds_for_retry(work->ledger) : outside_sheds();
    /* An enclosing operator may hold pointers into the tensors that would be moved. */
    if (!has_room && !operator_depth)
        has_room = outside_gives_way(work->ledger ? NULL : work->args, work->kwargs);
    return has_room && (!work->rewinder || take_nothing(METHOD0(work->rewinder, rewind)) == 0);
}

static PyObject *retry(const attempt *work) {
    PyObject *result = try_once(work);
    while (!result && recovers(work)) result = try_once(work);
    return result;
}

/* Runs an operator once, so that the operations inside it can be retried. With the dispatch key for
 * operators on, the operator itself would be intercepted again. So only factories are intercepted
 * at first, and the first factory switches that key on. */
static PyObject *retry_inside(const attempt *work) {
    bool was_on = keys_switch(false);
    keys_include_factories();
    operator_depth++;
    PyObject *result = try_once(work);
    operator_depth--;
    keys_switch(was_on);
    return result;
}

PyObject *retry_operator(const operator_info *info, const attempt *work) {
    if (!(info->traits & WRITES_EARLY)) return retry(work);
    /* A collective hands this thread's dispatch keys to its worker threads. */
    if (!outside_is_watched() || is_collective(info)) return try_once(work);
    return retry_inside(work);
}

PyObject *retry_method(Call *call, PyObject *method, PyObject *args) {
    attempt work = {.ledger = call->ledger, .function = method, .args = args};
    PyObject *result = method && args ? retry(&work) : NULL;
    Py_XDECREF(method);
    Py_XDECREF(args);
    return result;
}
