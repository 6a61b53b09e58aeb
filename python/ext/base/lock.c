#include "ext/base/lock.h"

pending_error error_set_aside(void) {
    pending_error pending;
    PyErr_Fetch(&pending.type, &pending.error, &pending.traceback);
    return pending;
}

void error_take_back(pending_error pending) {
    if (PyErr_Occurred() && PyErr_ExceptionMatches(PyExc_KeyboardInterrupt)) PyErr_SetInterrupt();
    PyErr_Restore(pending.type, pending.error, pending.traceback);
}

int ledger_enter(Ledger *ledger) {
    unsigned long thread = PyThread_get_thread_ident();
    if (ledger->owner == thread) {
        PyErr_SetString(TORCH(RecoupError), "recoup was called from inside one of its own replays");
        return -1;
    }
    if (!rc_mutex_try_lock(&ledger->lock)) {
        PyThreadState *state = PyEval_SaveThread();
        rc_mutex_lock(&ledger->lock);
        PyEval_RestoreThread(state);
    }
    ledger->owner = thread;
    return 0;
}

bool ledger_try_enter(Ledger *ledger) {
    if (!rc_mutex_try_lock(&ledger->lock)) return false;
    ledger->owner = PyThread_get_thread_ident();
    return true;
}

int ledger_enter_nested(Ledger *ledger) {
    if (ledger->owner != PyThread_get_thread_ident()) return ledger_enter(ledger);
    ledger->nested_entries++;
    return 0;
}

void ledger_stash_error(Ledger *ledger) {
    if (ledger->error_type)
        error_take_back((pending_error){0});
    else
        PyErr_Fetch(&ledger->error_type, &ledger->error, &ledger->error_traceback);
}

/* Drops a callback's error that the engine has recovered from. Ctrl-C is delivered again. */
static void forget_error(Ledger *ledger) {
    if (!ledger->error_type) return;
    if (PyErr_GivenExceptionMatches(ledger->error_type, PyExc_KeyboardInterrupt))
        PyErr_SetInterrupt();
    Py_CLEAR(ledger->error_type);
    Py_CLEAR(ledger->error);
    Py_CLEAR(ledger->error_traceback);
}

/* The caller holds a reference to the ledger. */
static void unlock(Ledger *ledger) {
    if (ledger->chores.count || ledger->error_type) {
        pending_error pending = error_set_aside();
        forget_error(ledger);
        for (size_t i = 0; i < ledger->chores.count; i++) {
            chore work = ledger->chores.at[i];
            work.run(work.object, work.id);
            forget_error(ledger);
        }
        ledger->chores.count = 0;
        error_take_back(pending);
    }
    ledger->owner = 0;
    rc_mutex_unlock(&ledger->lock);
}

int ledger_leave(Ledger *ledger, recoup_status status) {
    if (ledger->nested_entries) {
        ledger->nested_entries--;
        if (status != RECOUP_OK) raise_status(status);
        return status == RECOUP_OK ? 0 : -1;
    }
    if (status != RECOUP_OK && ledger->error_type) {
        PyErr_Restore(ledger->error_type, ledger->error, ledger->error_traceback);
        ledger->error_type = ledger->error = ledger->error_traceback = NULL;
    } else if (status != RECOUP_OK) {
        raise_status(status);
    }
    unlock(ledger);
    return status == RECOUP_OK ? 0 : -1;
}

void ledger_do(Ledger *ledger, chore work) {
    /* If the list cannot grow, the chore is skipped and its object leaks. */
    if (!RC_PUSH(ledger->chores, work) || !ledger_try_enter(ledger)) return;
    Py_INCREF((PyObject *)ledger);
    unlock(ledger);
    Py_DECREF((PyObject *)ledger);
}

static int leave_if_closed(Client *self) {
    if (self->client) return 0;
    ledger_leave(self->ledger, RECOUP_OK);
    PyErr_SetString(TORCH(RecoupError), "this handle has been removed");
    return -1;
}

int client_enter(Client *self) {
    return ledger_enter(self->ledger) < 0 ? -1 : leave_if_closed(self);
}

int client_enter_nested(Client *self) {
    return ledger_enter_nested(self->ledger) < 0 ? -1 : leave_if_closed(self);
}

bool ledger_sheds_for_retry(Ledger *ledger) {
    if (!PyErr_ExceptionMatches(TORCH(OutOfMemoryError)) ||
        ledger->owner == PyThread_get_thread_ident())
        return false;
    pending_error pending = error_set_aside();
    bool has_shed = false;
    if (ledger_enter(ledger) == 0) {
        has_shed = recoup_step_shed(ledger->ledger);
        ledger_leave(ledger, RECOUP_OK);
    }
    error_take_back(pending);
    if (has_shed) PyErr_Clear();
    return has_shed;
}
