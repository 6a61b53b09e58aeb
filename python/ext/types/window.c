/* The Python binding of a window and its groups. Whatever may wait runs without the GIL. */
#include "ext/types/store.h"

typedef struct Window {
    PyObject_HEAD recoup_window *window;
    PyObject *claim;
    bool is_busy;
    PyThreadState *waiting;
    RC_LIST(recoup_group *) dropped; /* by a destructor, while the window was busy */
} Window;

typedef struct Group {
    PyObject_HEAD Window *window;
    recoup_group *group;
    size_t count;
} Group;

static PyTypeObject *window_type, *group_type;

/* --- Windows --------------------------------------------------------------------------------- */

static int enter(Window *self) {
    if (self->is_busy) {
        PyErr_SetString(TORCH(RecoupError), "weights are being streamed by another call");
        return -1;
    }
    self->is_busy = true;
    self->waiting = PyEval_SaveThread();
    return 0;
}

/* A callback's exception takes precedence over the engine's error message. */
static PyObject *leave(Window *self, recoup_status status) {
    PyEval_RestoreThread(self->waiting);
    if (status != RECOUP_OK && !PyErr_Occurred()) raise_status(status);
    while (self->dropped.count) recoup_group_free(self->dropped.at[--self->dropped.count]);
    self->is_busy = false;
    return status == RECOUP_OK ? Py_NewRef(Py_None) : NULL;
}

static void *claim(void *context, size_t slot, size_t bytes) {
    Window *self = context;
    PyEval_RestoreThread(self->waiting);
    PyObject *number =
        PyObject_CallFunction(self->claim, "nn", (Py_ssize_t)slot, (Py_ssize_t)bytes);
    void *address = number ? PyLong_AsVoidPtr(number) : NULL;
    Py_XDECREF(number);
    self->waiting = PyEval_SaveThread();
    return address;
}

static bool is_interrupted(void *context) {
    Window *self = context;
    PyEval_RestoreThread(self->waiting);
    bool interrupted = PyErr_CheckSignals() < 0;
    self->waiting = PyEval_SaveThread();
    return interrupted;
}

/* Window(CUDA ordinal or -1, claim) */
static PyObject *window_new(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    (void)kwargs;
    int device = 0;
    PyObject *claimer = NULL;
    if (!PyArg_ParseTuple(args, "iO", &device, &claimer)) return NULL;
    Window *self = (Window *)PyType_GenericAlloc(type, 0);
    if (!self) return NULL;
    self->claim = Py_NewRef(claimer);
    recoup_window_host host = {self, claim, is_interrupted};
    recoup_status status = recoup_window_new(device, &host, &self->window);
    if (status == RECOUP_OK) return (PyObject *)self;
    Py_DECREF((PyObject *)self);
    return raise_status(status);
}

static void window_dealloc(PyObject *object) {
    Window *self = (Window *)object;
    recoup_window_free(self->window);
    rc_free((void *)self->dropped.at);
    Py_DECREF(self->claim);
    free_instance(object);
}

static PyObject *set_slots(PyObject *object, PyObject *args) {
    Window *self = (Window *)object;
    unsigned count = 0;
    if (!PyArg_ParseTuple(args, "I", &count) || enter(self) < 0) return NULL;
    return leave(self, recoup_window_set_slots(self->window, count));
}

/* expect(group, stream), for forward */
static PyObject *expect(PyObject *object, PyObject *args) {
    Window *self = (Window *)object;
    Group *group = NULL;
    void *stream = NULL;
    if (!PyArg_ParseTuple(args, "O!O&", group_type, &group, parse_address, &stream) ||
        enter(self) < 0)
        return NULL;
    return leave(self, recoup_window_expect(self->window, group->group, RECOUP_FORWARD, stream));
}

/* take(group, in backward, stream, taken) appends the slot to the list `taken`. A return value
 * could be lost to Ctrl-C, and the slot would then never be given back. */
static PyObject *take(PyObject *object, PyObject *args) {
    Window *self = (Window *)object;
    Group *group = NULL;
    int in_backward = 0;
    void *stream = NULL;
    PyObject *taken = NULL;
    if (!PyArg_ParseTuple(args, "O!pO&O!", group_type, &group, &in_backward, parse_address, &stream,
                          &PyList_Type, &taken) ||
        enter(self) < 0)
        return NULL;
    size_t slot = 0;
    recoup_direction direction = in_backward ? RECOUP_BACKWARD : RECOUP_FORWARD;
    recoup_status status = recoup_window_take(self->window, group->group, direction, stream, &slot);
    if (take_nothing(leave(self, status)) < 0) return NULL;
    PyObject *number = PyLong_FromSize_t(slot);
    int appended = number ? PyList_Append(taken, number) : -1;
    Py_XDECREF(number);
    return appended < 0 ? NULL : Py_NewRef(Py_None);
}

/* give_back(taken, stream) pops the slot that it gives back. */
static PyObject *give_back(PyObject *object, PyObject *args) {
    Window *self = (Window *)object;
    PyObject *taken = NULL;
    void *stream = NULL;
    if (!PyArg_ParseTuple(args, "O!O&", &PyList_Type, &taken, parse_address, &stream)) return NULL;
    long long slot = take_integer(PyObject_CallMethod(taken, "pop", NULL));
    if (slot < 0 || enter(self) < 0) return NULL;
    return leave(self, recoup_window_give_back(self->window, (size_t)slot, stream));
}

static PyObject *end_pass(PyObject *object, PyObject *Py_UNUSED(nothing)) {
    Window *self = (Window *)object;
    return enter(self) < 0 ? NULL : leave(self, recoup_window_end_pass(self->window));
}

static PyObject *forget_earlier(PyObject *object, PyObject *Py_UNUSED(nothing)) {
    Window *self = (Window *)object;
    if (enter(self) < 0) return NULL;
    recoup_window_forget_earlier(self->window);
    return leave(self, RECOUP_OK);
}

static PyObject *clear(PyObject *object, PyObject *Py_UNUSED(nothing)) {
    Window *self = (Window *)object;
    return enter(self) < 0 ? NULL : leave(self, recoup_window_clear(self->window));
}

static PyObject *describe(PyObject *object, PyObject *Py_UNUSED(nothing)) {
    Window *self = (Window *)object;
    if (enter(self) < 0) return NULL;
    recoup_window_info info = recoup_window_describe(self->window);
    Py_DECREF(leave(self, RECOUP_OK));
    return Py_BuildValue(
        "{sKsdsdsdsd}", "fetched_bytes", (unsigned long long)info.fetched_bytes, "stall_seconds",
        info.stall_seconds, "in_bytes_per_second", info.link.in_bytes_per_second, "latency_seconds",
        info.link.latency_seconds, "compute_seconds_per_byte", info.link.compute_seconds_per_byte);
}

/* --- Groups ---------------------------------------------------------------------------------- */

static bool all_are(PyObject *tuple, PyTypeObject *type) {
    for (Py_ssize_t i = 0; i < PyTuple_Size(tuple); i++)
        if (Py_TYPE(PyTuple_GetItem(tuple, i)) != type) {
            PyErr_Format(PyExc_TypeError, "expected a tuple of %R", type);
            return false;
        }
    return true;
}

static PyObject *order(PyObject *object, PyObject *args) {
    Window *self = (Window *)object;
    PyObject *tuple = NULL;
    if (!PyArg_ParseTuple(args, "O!", &PyTuple_Type, &tuple) || !all_are(tuple, group_type))
        return NULL;
    size_t count = (size_t)PyTuple_Size(tuple);
    recoup_group **groups = NULL;
    if (!RC_NEW(groups, count)) return PyErr_NoMemory();
    for (size_t i = 0; i < count; i++)
        groups[i] = ((Group *)PyTuple_GetItem(tuple, (Py_ssize_t)i))->group;
    int entered = enter(self);
    if (entered == 0) recoup_groups_order(groups, count);
    rc_free((void *)groups);
    return entered < 0 ? NULL : leave(self, RECOUP_OK);
}

/* Group(window, homes) */
static PyObject *group_new(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    (void)kwargs;
    Window *window = NULL;
    PyObject *tuple = NULL;
    if (!PyArg_ParseTuple(args, "O!O!", window_type, &window, &PyTuple_Type, &tuple) ||
        !all_are(tuple, home_type))
        return NULL;
    Group *self = (Group *)PyType_GenericAlloc(type, 0);
    if (!self) return NULL;
    self->window = (Window *)Py_NewRef((PyObject *)window);
    self->count = (size_t)PyTuple_Size(tuple);
    recoup_home **homes = NULL;
    if (!RC_NEW(homes, self->count)) PyErr_NoMemory();
    for (size_t i = 0; homes && i < self->count; i++)
        homes[i] = ((Home *)PyTuple_GetItem(tuple, (Py_ssize_t)i))->home;
    if (homes && enter(window) == 0)
        Py_XDECREF(
            leave(window, recoup_group_new(window->window, homes, self->count, &self->group)));
    rc_free((void *)homes);
    if (self->group) return (PyObject *)self;
    Py_DECREF((PyObject *)self);
    return NULL;
}

/* The group's bytes in a slot, and the offset of each home. */
static PyObject *layout(PyObject *object, PyObject *Py_UNUSED(nothing)) {
    const Group *self = (Group *)object;
    PyObject *offsets = PyList_New((Py_ssize_t)self->count);
    for (size_t i = 0; offsets && i < self->count; i++) {
        PyObject *offset = PyLong_FromSize_t(recoup_group_offset(self->group, i));
        if (!offset || PyList_SetItem(offsets, (Py_ssize_t)i, offset) < 0) Py_CLEAR(offsets);
    }
    return Py_BuildValue("nN", (Py_ssize_t)recoup_group_bytes(self->group), offsets);
}

static PyObject *fetched_bytes(PyObject *object, PyObject *Py_UNUSED(nothing)) {
    return PyLong_FromUnsignedLongLong(recoup_group_fetched_bytes(((Group *)object)->group));
}

static PyObject *forget(PyObject *object, PyObject *Py_UNUSED(nothing)) {
    const Group *self = (Group *)object;
    if (enter(self->window) < 0) return NULL;
    recoup_group_forget(self->group);
    return leave(self->window, RECOUP_OK);
}

static void group_dealloc(PyObject *object) {
    Group *self = (Group *)object;
    if (self->window->is_busy)
        (void)RC_PUSH(self->window->dropped, self->group);
    else
        recoup_group_free(self->group);
    Py_DECREF((PyObject *)self->window);
    free_instance(object);
}

int add_weight_types(PyObject *module) {
    static PyMethodDef of_window[] = {{"set_slots", set_slots, METH_VARARGS, NULL},
                                      {"order", order, METH_VARARGS, NULL},
                                      {"expect", expect, METH_VARARGS, NULL},
                                      {"take", take, METH_VARARGS, NULL},
                                      {"give_back", give_back, METH_VARARGS, NULL},
                                      {"end_pass", end_pass, METH_NOARGS, NULL},
                                      {"forget_earlier", forget_earlier, METH_NOARGS, NULL},
                                      {"clear", clear, METH_NOARGS, NULL},
                                      {"describe", describe, METH_NOARGS, NULL},
                                      {0}};
    static PyMethodDef of_group[] = {{"layout", layout, METH_NOARGS, NULL},
                                     {"fetched_bytes", fetched_bytes, METH_NOARGS, NULL},
                                     {"forget", forget, METH_NOARGS, NULL},
                                     {0}};
    if (add_simple_type(module, "recoup._engine.Window", sizeof(Window), window_new, window_dealloc,
                        of_window, &window_type) < 0 ||
        add_simple_type(module, "recoup._engine.Group", sizeof(Group), group_new, group_dealloc,
                        of_group, &group_type) < 0 ||
        PyModule_AddIntConstant(module, "DEFAULT_SLOTS", RECOUP_DEFAULT_SLOTS) < 0)
        return -1;
    return add_home_types(module) < 0 ? -1 : add_weight_plan_functions(module);
}
