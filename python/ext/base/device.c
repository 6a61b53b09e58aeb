#include "ext/base/device.h"

#include "ext/base/heap.h"

static recoup_memory read_memory(void *context) {
    Ledger *ledger = context;
    if (ledger->read_memory == Py_None) return heap_read(HEAP_FOR_ENGINE);
    long long now = 0;
    long long most = 0;
    long long least = 0;
    PyObject *reading = PyObject_CallNoArgs(ledger->read_memory);
    bool failed = !reading || !PyArg_ParseTuple(reading, "LLL", &now, &most, &least);
    Py_XDECREF(reading);
    if (failed && ledger->reading_error.type)
        error_take_back((pending_error){0});
    else if (failed)
        ledger->reading_error = error_set_aside();
    return (recoup_memory){failed ? RECOUP_NO_READING : now, most, least};
}

int leave_step_call(Ledger *ledger, recoup_status status) {
    if (ledger_leave(ledger, status) < 0) return -1;
    pending_error pending = ledger->reading_error;
    if (!pending.type) return 0;
    ledger->reading_error = (pending_error){0};
    error_take_back(pending);
    return -1;
}

static void *current_stream(void *context) {
    Ledger *ledger = context;
    PyObject *number = PyObject_CallNoArgs(ledger->stream);
    void *stream = number ? PyLong_AsVoidPtr(number) : NULL;
    Py_XDECREF(number);
    if (PyErr_Occurred()) ledger_stash_error(ledger);
    return stream;
}

static void waiting(void *context, bool begins) {
    Ledger *ledger = context;
    if (begins)
        ledger->waiting = PyEval_SaveThread();
    else
        PyEval_RestoreThread(ledger->waiting);
}

static bool is_raising_later; /* guarded by the GIL */

static int raise_later(void *error) {
    is_raising_later = false;
    PyErr_SetObject((PyObject *)Py_TYPE((PyObject *)error), error);
    Py_DECREF((PyObject *)error);
    return -1;
}

static bool is_ctrl_c(PyObject *type) {
    return type && PyErr_GivenExceptionMatches(type, PyExc_KeyboardInterrupt);
}

/* Runs Python's signal handlers. An exception from a handler, such as KeyboardInterrupt, cannot be
 * raised here, so it is raised as soon as Python code runs again. */
static bool is_interrupted(void *context) {
    waiting(context, false);
    pending_error earlier = error_set_aside();
    bool interrupted =
        is_raising_later || is_ctrl_c(earlier.type) || is_ctrl_c(((Ledger *)context)->error_type);
    if (!interrupted && PyErr_CheckSignals() < 0) {
        interrupted = true;
        pending_error raised = error_set_aside();
        PyErr_NormalizeException(&raised.type, &raised.error, &raised.traceback);
        is_raising_later = Py_AddPendingCall(raise_later, raised.error) == 0;
        if (!is_raising_later) {
            Py_DECREF(raised.error);
            PyErr_SetInterrupt();
        }
        Py_DECREF(raised.type);
        Py_XDECREF(raised.traceback);
    }
    error_take_back(earlier);
    waiting(context, true);
    return interrupted;
}

static bool ran_out(void *context) {
    Ledger *ledger = context;
    if (!ledger->error_type ||
        !PyErr_GivenExceptionMatches(ledger->error_type, TORCH(OutOfMemoryError)))
        return false;
    Py_CLEAR(ledger->error_type);
    Py_CLEAR(ledger->error);
    Py_CLEAR(ledger->error_traceback);
    return true;
}

static atomic_int alarmed_process; /* a forked data loader inherits the alarm, but no tier */

/* Called by PyTorch's CPU allocator, from inside whichever operation is about to allocate. */
static void ring(void *context, size_t bytes) {
    Ledger *ledger = context;
    if (rc_os_process() != alarmed_process) return;
    PyGILState_STATE state = PyGILState_Ensure();
    pending_error pending = error_set_aside();
    if (ledger_try_enter(ledger)) {
        recoup_step_make_room(ledger->ledger, (int64_t)bytes);
        ledger_leave(ledger, RECOUP_OK);
    }
    error_take_back(pending);
    PyGILState_Release(state);
}

static void set_alarm(void *context, int64_t now_bytes) {
    bool is_on = now_bytes != INT64_MAX;
    if (!is_on || !alarmed_process) alarmed_process = is_on ? rc_os_process() : 0;
    heap_set_alarm(now_bytes, is_on ? ring : NULL, context);
}

void fill_in_device_callbacks(Ledger *ledger, recoup_host *host) {
    host->context = ledger;
    host->read_memory = read_memory;
    host->stream = ledger->stream == Py_None ? NULL : current_stream;
    host->ran_out = ran_out;
    host->set_alarm = ledger->read_memory == Py_None && heap_is_counted() ? set_alarm : NULL;
    host->waiting = waiting;
    host->is_interrupted = is_interrupted;
}
