#include "ext/tape/outside.h"

/* These are guarded by the GIL. The tuple `ledgers` is replaced, never changed, so a loop can hold
 * on to it while another thread ends a step. */
static PyObject *ledgers;
static PyObject *make_drawing;
static PyObject *give_way;
static PyObject *handler;

bool outside_is_watched(void) { return ledgers && (PyTuple_Size(ledgers) || give_way || handler); }

PyObject *outside_handler(void) { return handler; }

int outside_set_handler(PyObject *function, PyObject *drawing) {
    if (!ledgers && !(ledgers = PyTuple_New(0))) return -1;
    if (!make_drawing) make_drawing = Py_NewRef(drawing);
    PyObject *earlier = handler;
    handler = Py_XNewRef(function);
    Py_XDECREF(earlier);
    return 0;
}

void outside_watch_between_steps(PyObject *function) {
    PyObject *earlier = give_way;
    give_way = Py_XNewRef(function);
    Py_XDECREF(earlier);
}

static int set_watched(Ledger *ledger, bool is_watched) {
    PyObject *set = PySet_New(ledgers);
    int status = set ? (is_watched ? PySet_Add : PySet_Discard)(set, (PyObject *)ledger) : -1;
    PyObject *tuple = status >= 0 ? PySequence_Tuple(set) : NULL;
    Py_XDECREF(set);
    if (!tuple) return -1;
    PyObject *earlier = ledgers;
    ledgers = tuple;
    Py_XDECREF(earlier);
    return 0;
}

int outside_watch(Ledger *ledger, PyObject *drawing) {
    Py_XDECREF(make_drawing);
    make_drawing = Py_NewRef(drawing);
    return set_watched(ledger, true);
}

int outside_stop_watching(Ledger *ledger) { return set_watched(ledger, false); }

/* Autograd runs each node with the dispatch keys that were on when backward began. So the loss's
 * `ones_like` is the last chance to stop watching for all of backward. */
static int begins_backward(const operator_info *info, PyObject *args) {
    if (!(info->traits & SEEDS_BACKWARD)) return 0;
    PyObject *loss = PyTuple_GetItem(args, 0);
    int needs_gradient = loss ? take_truth(PyObject_GetAttr(loss, NAME(requires_grad))) : -1;
    long long count = needs_gradient > 0 ? take_integer(METHOD0(loss, numel)) : needs_gradient;
    return count < 0 ? -1 : count == 1;
}

static int make_room(PyObject *watched, bool is_loss_made) {
    for (Py_ssize_t i = 0; i < PyTuple_Size(watched); i++) {
        Ledger *ledger = (Ledger *)PyTuple_GetItem(watched, i);
        if (!ledger_try_enter(ledger)) continue;
        bool is_worth_watching = recoup_step_make_room(ledger->ledger, 0) &&
                                 !(is_loss_made && recoup_step_has_ample_room(ledger->ledger));
        ledger_leave(ledger, RECOUP_OK);
        if (!is_worth_watching && outside_stop_watching(ledger) < 0) return -1;
    }
    return PyErr_Occurred() ? -1 : 0;
}

bool outside_gives_way(PyObject *args, PyObject *kwargs) {
    if (!give_way || !PyErr_ExceptionMatches(TORCH(OutOfMemoryError))) return false;
    pending_error pending = error_set_aside();
    PyObject *function = Py_NewRef(give_way);
    bool has_room =
        take_truth(CALL(function, args ? args : Py_None, kwargs ? kwargs : Py_None)) > 0;
    Py_DECREF(function);
    error_take_back(pending);
    if (has_room) PyErr_Clear();
    return has_room;
}

bool outside_sheds(void) {
    PyObject *watched = Py_NewRef(ledgers);
    bool has_shed = false;
    for (Py_ssize_t i = 0; !has_shed && i < PyTuple_Size(watched); i++)
        has_shed = ledger_sheds_for_retry((Ledger *)PyTuple_GetItem(watched, i));
    Py_DECREF(watched);
    return has_shed;
}

PyObject *outside_prepare(const operator_info *info, PyObject *args, PyObject *kwargs) {
    int is_loss_made = begins_backward(info, args);
    if (is_loss_made < 0) return NULL;
    PyObject *watched = Py_NewRef(ledgers);
    int status = make_room(watched, is_loss_made);
    Py_DECREF(watched);
    if (status < 0) return NULL;
    if (!(info->traits & MAY_DRAW)) Py_RETURN_NONE;
    return CALL(make_drawing, info->function, args, kwargs ? kwargs : Py_None);
}
