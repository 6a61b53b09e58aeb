/* Nothing here releases the GIL, so no other lock is needed. Between two calls, another thread or a
 * garbage collection may pass the controller a newer reading. */
#include "ext/types/budget.h"

#include "budget/controller.h"
#include "budget/limit.h"
#include "budget/staying.h"
#include "ext/types/profile_columns.h"

#include <structmember.h>

int parse_budget(PyObject *pair, void *budget) {
    int kind = 0;
    long long bytes = 0;
    if (!PyArg_ParseTuple(pair, "iL", &kind, &bytes)) return 0;
    *(recoup_budget *)budget = (recoup_budget){(recoup_budget_kind)kind, bytes};
    return 1;
}

int parse_start(PyObject *object, void *start) {
    static const column fields[] = {COLUMN(recoup_start, held_bytes),
                                    COLUMN(recoup_start, free_bytes),
                                    COLUMN(recoup_start, reserve_bytes),
                                    COLUMN(recoup_start, margin),
                                    COLUMN(recoup_start, accumulating),
                                    COLUMN(recoup_start, input_bytes),
                                    COLUMN(recoup_start, callers_bytes),
                                    COLUMN(recoup_start, cap_bytes),
                                    {0}};
    return row_from_attributes(fields, object, start);
}

/* --- Controller --- */

typedef struct Controller {
    PyObject_HEAD rc_controller state;
    rc_readings readings;
    rc_card card;
} Controller;

#define STATE(self) (&((Controller *)(self))->state)
#define READINGS(self) (&((Controller *)(self))->readings)
#define CARD(self) (&((Controller *)(self))->card)

static int parse_counters(PyObject *object, void *counters) {
    static const column fields[] = {COLUMN(rc_counters, allocated_bytes),
                                    COLUMN(rc_counters, peak_bytes),
                                    COLUMN(rc_counters, reserved_bytes),
                                    COLUMN(rc_counters, summed_bytes),
                                    COLUMN(rc_counters, summed_reserved_bytes),
                                    COLUMN(rc_counters, inactive_split_bytes),
                                    COLUMN(rc_counters, pending_bytes),
                                    COLUMN(rc_counters, private_bytes),
                                    COLUMN(rc_counters, retries),
                                    COLUMN(rc_counters, ooms),
                                    {0}};
    return row_from_attributes(fields, object, counters);
}

static PyObject *see(PyObject *self, PyObject *counters) {
    rc_counters now = {0};
    if (!parse_counters(counters, &now)) return NULL;
    rc_controller_see(STATE(self), &now);
    Py_RETURN_NONE;
}

static PyObject *see_card(PyObject *self, PyObject *card) {
    static const column fields[] = {
        COLUMN(rc_card, unused_bytes),     COLUMN(rc_card, total_bytes),
        COLUMN(rc_card, allowed_share),    COLUMN(rc_card, is_integrated),
        COLUMN(rc_card, spills),           COLUMN(rc_card, has_grant),
        COLUMN(rc_card, free_ram_bytes),   COLUMN(rc_card, granted_bytes),
        COLUMN(rc_card, used_grant_bytes), {0}};
    return row_from_attributes(fields, card, CARD(self)) ? Py_NewRef(Py_None) : NULL;
}

static PyObject *room(PyObject *self, PyObject *Py_UNUSED(nothing)) {
    static const column fields[] = {COLUMN(rc_card_room, held_bytes),
                                    COLUMN(rc_card_room, free_bytes),
                                    COLUMN(rc_card_room, foreign_bytes),
                                    {0}};
    rc_card_room found = rc_card_room_of(CARD(self), &STATE(self)->now);
    return dict_from_row(&(table){.columns = fields}, &found);
}

/* Returns what a ledger's `read_memory` does, and whether to empty the cache. */
static PyObject *meter(PyObject *self, PyObject *args) {
    long long collected = 0;
    rc_counters now = {0};
    if (!PyArg_ParseTuple(args, "LO&", &collected, parse_counters, &now)) return NULL;
    rc_controller_see(STATE(self), &now);
    recoup_memory read = rc_readings_take(READINGS(self), collected, &now);
    return Py_BuildValue("(LLL)N", (long long)read.now_bytes, (long long)read.most_bytes,
                         (long long)read.least_bytes,
                         PyBool_FromLong(rc_controller_note_running(STATE(self))));
}

static PyObject *note_collection(PyObject *self, PyObject *args) {
    rc_counters now = {0};
    int begins = 0;
    if (!PyArg_ParseTuple(args, "O&p", parse_counters, &now, &begins)) return NULL;
    rc_controller_see(STATE(self), &now);
    rc_readings_note_collection(READINGS(self), &now, begins);
    Py_RETURN_NONE;
}

static PyObject *start_afresh(PyObject *self, PyObject *Py_UNUSED(nothing)) {
    *STATE(self) = (rc_controller){0};
    Py_RETURN_NONE;
}

static PyObject *prepare(PyObject *self, PyObject *Py_UNUSED(nothing)) {
    return PyBool_FromLong(rc_controller_prepare(STATE(self), CARD(self)));
}

static PyObject *cap_bytes(PyObject *self, PyObject *args) {
    long long budget = 0;
    long long reserve = 0;
    if (!PyArg_ParseTuple(args, "LL", &budget, &reserve)) return NULL;
    return PyLong_FromLongLong(rc_controller_cap_bytes(STATE(self), CARD(self), budget, reserve));
}

static PyObject *end_step(PyObject *self, PyObject *args) {
    long long peak = 0;
    if (!PyArg_ParseTuple(args, "L", &peak)) return NULL;
    return PyBool_FromLong(rc_controller_end_step(STATE(self), CARD(self), peak));
}

static PyObject *abandon_step(PyObject *self, PyObject *Py_UNUSED(nothing)) {
    rc_controller_abandon_step(STATE(self), CARD(self));
    Py_RETURN_NONE;
}

static PyObject *weights_cap_bytes(PyObject *self, PyObject *args) {
    long long room_bytes = 0;
    if (!PyArg_ParseTuple(args, "L", &room_bytes)) return NULL;
    return PyLong_FromLongLong(rc_controller_weights_cap_bytes(STATE(self), room_bytes));
}

static PyObject *note_eviction(PyObject *self, PyObject *Py_UNUSED(nothing)) {
    STATE(self)->evictions++;
    Py_RETURN_NONE;
}

static PyMethodDef controller_methods[] = {
    {"see", see, METH_O, NULL},
    {"see_card", see_card, METH_O, NULL},
    {"room", room, METH_NOARGS, NULL},
    {"meter", meter, METH_VARARGS, NULL},
    {"note_collection", note_collection, METH_VARARGS, NULL},
    {"start_afresh", start_afresh, METH_NOARGS, NULL},
    {"prepare", prepare, METH_NOARGS, NULL},
    {"cap_bytes", cap_bytes, METH_VARARGS, NULL},
    {"end_step", end_step, METH_VARARGS, NULL},
    {"abandon_step", abandon_step, METH_NOARGS, NULL},
    {"weights_cap_bytes", weights_cap_bytes, METH_VARARGS, NULL},
    {"note_eviction", note_eviction, METH_NOARGS, NULL},
    {0}};
static PyMemberDef controller_members[] = {
    {"collected_bytes", T_LONGLONG, offsetof(Controller, readings.collected_bytes), READONLY, NULL},
    {0}};

/* --- Replanning --- */

typedef struct Replanning {
    PyObject_HEAD rc_replanning state;
} Replanning;

static PyObject *growth(PyObject *self, PyObject *Py_UNUSED(nothing)) {
    return PyFloat_FromDouble(rc_replanning_growth(&((Replanning *)self)->state));
}

static PyObject *take_turn(PyObject *self, PyObject *args) {
    long long room_bytes = 0;
    long long block_bytes = 0;
    int streams = 0;
    if (!PyArg_ParseTuple(args, "LLp", &room_bytes, &block_bytes, &streams)) return NULL;
    return PyBool_FromLong(
        rc_replanning_take_turn(&((Replanning *)self)->state, room_bytes, block_bytes, streams));
}

static PyObject *count_step(PyObject *self, PyObject *Py_UNUSED(nothing)) {
    rc_replanning_end_step(&((Replanning *)self)->state);
    Py_RETURN_NONE;
}

static PyMethodDef replanning_methods[] = {{"growth", growth, METH_NOARGS, NULL},
                                           {"take_turn", take_turn, METH_VARARGS, NULL},
                                           {"end_step", count_step, METH_NOARGS, NULL},
                                           {0}};
static PyMemberDef replanning_members[] = {
    {"steps", T_LONGLONG, offsetof(Replanning, state.steps), 0, NULL},
    {"planned_steps", T_LONGLONG, offsetof(Replanning, state.planned_steps), 0, NULL},
    {"input_bytes", T_LONGLONG, offsetof(Replanning, state.input_bytes), 0, NULL},
    {"is_due", T_BOOL, offsetof(Replanning, state.is_due), 0, NULL},
    {0}};

/* --- Functions --- */

static PyObject *limit_bytes(PyObject *Py_UNUSED(module), PyObject *args) {
    recoup_budget budget;
    recoup_start start = {0};
    if (!PyArg_ParseTuple(args, "O&O&", parse_budget, &budget, parse_start, &start)) return NULL;
    return PyLong_FromLongLong(rc_budget_aim_bytes(budget, &start));
}

static PyObject *floor_bytes(PyObject *Py_UNUSED(module), PyObject *args) {
    recoup_budget budget;
    recoup_start start = {0};
    long long peak = 0;
    if (!PyArg_ParseTuple(args, "O&O&L", parse_budget, &budget, parse_start, &start, &peak))
        return NULL;
    return PyLong_FromLongLong(recoup_budget_floor_bytes(budget.kind, &start, peak));
}

static PyObject *ceiling_bytes(PyObject *Py_UNUSED(module), PyObject *args) {
    long long bytes[3] = {0};
    if (!PyArg_ParseTuple(args, "LLL", &bytes[0], &bytes[1], &bytes[2])) return NULL;
    return PyLong_FromLongLong(rc_ceiling_bytes(bytes[0], bytes[1], bytes[2], 0));
}

static PyObject *staying_share(PyObject *Py_UNUSED(module), PyObject *args) {
    long long bytes[3] = {0};
    if (!PyArg_ParseTuple(args, "LLL", &bytes[0], &bytes[1], &bytes[2])) return NULL;
    return PyFloat_FromDouble(rc_staying_share(bytes[0], bytes[1], bytes[2]));
}

static PyObject *spread(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *blocks = NULL;
    double share = 0;
    double credit_bytes = 0;
    if (!PyArg_ParseTuple(args, "O!d", &PyList_Type, &blocks, &share)) return NULL;
    PyObject *streamed = PyList_New(0);
    for (Py_ssize_t i = 0; streamed && i < PyList_Size(blocks); i++) {
        long long bytes = PyLong_AsLongLong(PyList_GetItem(blocks, i));
        PyObject *flag = rc_block_stays(&credit_bytes, share, bytes) ? Py_False : Py_True;
        if (PyErr_Occurred() || PyList_Append(streamed, flag) < 0) Py_CLEAR(streamed);
    }
    return streamed;
}

static PyMethodDef functions[] = {
    {"limit_bytes", limit_bytes, METH_VARARGS, "What a budget and a cap let a step add."},
    {"floor_bytes", floor_bytes, METH_VARARGS, "The least budget of a kind that allows a peak."},
    {"ceiling_bytes", ceiling_bytes, METH_VARARGS, "Where a GPU's plans settle."},
    {"staying_share", staying_share, METH_VARARGS, "Of the weights of models that share a room."},
    {"spread", spread, METH_VARARGS, "Which blocks to stream, so that a share of the bytes stays."},
    {0}};

#define ADD_MARGIN(name) (dict_put(margins, #name, PyFloat_FromDouble(RC_##name)) == 0)

static bool add_margins(PyObject *module) {
    PyObject *margins = PyDict_New();
    bool is_added = margins && ADD_MARGIN(USUAL_MARGIN) && ADD_MARGIN(RESIDENT_MARGIN) &&
                    ADD_MARGIN(CALLERS_INPUTS) && ADD_MARGIN(OPTIMIZER_STATES) &&
                    ADD_MARGIN(RAM_SHARE_TOLERANCE) && ADD_MARGIN(FITTING_SHARE) &&
                    ADD_MARGIN(MOST_BYTES_PER_TRAINED_BYTE) && ADD_MARGIN(NOTABLE_SHARE) &&
                    PyModule_AddObjectRef(module, "MARGINS", margins) == 0;
    Py_XDECREF(margins);
    return is_added;
}

int add_budget_types(PyObject *module) {
    static PyType_Slot controller_slots[] = {
        {Py_tp_methods, controller_methods}, {Py_tp_members, controller_members}, {0}};
    static PyType_Slot replanning_slots[] = {
        {Py_tp_methods, replanning_methods}, {Py_tp_members, replanning_members}, {0}};
    static PyType_Spec controller = {"recoup._engine.Controller", sizeof(Controller), 0,
                                     Py_TPFLAGS_DEFAULT, controller_slots};
    static PyType_Spec replanning = {"recoup._engine.Replanning", sizeof(Replanning), 0,
                                     Py_TPFLAGS_DEFAULT, replanning_slots};
    static PyTypeObject *types[2];
    if (!add_margins(module) || add_type(module, &controller, &types[0]) < 0 ||
        add_type(module, &replanning, &types[1]) < 0)
        return -1;
    return PyModule_AddFunctions(module, functions);
}
