/* What Python asks about the process and the machine: memory, mappings and shared libraries. */
#include "ext/types/system.h"

#include "store/host_memory.h"

static PyObject *total_ram_bytes(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(nothing)) {
    return PyLong_FromSize_t(rc_os_total_ram_bytes());
}

static PyObject *free_ram_bytes(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(nothing)) {
    return PyLong_FromSize_t(rc_free_ram_bytes());
}

static PyObject *spare_ram_bytes(PyObject *Py_UNUSED(module), PyObject *args) {
    Py_ssize_t held_bytes = 0;
    int ranks = 0;
    if (!PyArg_ParseTuple(args, "ni", &held_bytes, &ranks)) return NULL;
    return PyFloat_FromDouble(rc_spare_ram_bytes(RC_HOMES_SHARE, held_bytes, ranks));
}

static PyObject *resident_bytes(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(nothing)) {
    return PyLong_FromSize_t(rc_os_resident_bytes());
}

static PyObject *trim_heap(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(nothing)) {
    rc_os_trim_heap();
    Py_RETURN_NONE;
}

static PyObject *video_memory(PyObject *Py_UNUSED(module), PyObject *args) {
    int ordinal = 0;
    if (!PyArg_ParseTuple(args, "i", &ordinal)) return NULL;
    rc_video_memory memory;
    if (!rc_cuda_video_memory(ordinal, &memory)) Py_RETURN_NONE;
    return Py_BuildValue("KK", (unsigned long long)memory.on_card.budget_bytes,
                         (unsigned long long)memory.on_card.used_bytes);
}

/* Consumes `item`. After a failure `*list` is NULL. */
static void append(PyObject **list, PyObject *item) {
    if (!item || PyList_Append(*list, item) < 0) Py_CLEAR(*list);
    Py_XDECREF(item);
}

static void add_mapping(void *context, const rc_mapping *mapping) {
    PyObject **list = (PyObject **)context;
    if (*list)
        append(list,
               Py_BuildValue("KKKKy", (unsigned long long)mapping->start,
                             (unsigned long long)mapping->end, (unsigned long long)mapping->offset,
                             (unsigned long long)mapping->inode, mapping->path));
}

static PyObject *list_mappings(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(nothing)) {
    PyObject *mappings = PyList_New(0);
    rc_os_visit_mappings(add_mapping, (void *)&mappings);
    return mappings;
}

static PyObject *count_loads(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(nothing)) {
    return PyLong_FromUnsignedLongLong(rc_os_count_loads());
}

static void add_path(void *context, const char *path) {
    PyObject **list = (PyObject **)context;
    if (*list) append(list, PyBytes_FromString(path));
}

static PyObject *list_libraries(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(nothing)) {
    PyObject *paths = PyList_New(0);
    rc_os_visit_libraries(add_path, (void *)&paths);
    return paths;
}

static PyObject *library_has(PyObject *Py_UNUSED(module), PyObject *args) {
    const char *path = NULL;
    const char *symbol = NULL;
    if (!PyArg_ParseTuple(args, "yy", &path, &symbol)) return NULL;
    return PyBool_FromLong(rc_os_library_reaches(path, symbol));
}

int add_system_functions(PyObject *module) {
    static PyMethodDef functions[] = {
        {"total_ram_bytes", total_ram_bytes, METH_NOARGS, "Of the machine."},
        {"free_ram_bytes", free_ram_bytes, METH_NOARGS, "Within the process's limits."},
        {"spare_ram_bytes", spare_ram_bytes, METH_VARARGS, "For homes: bytes held, ranks."},
        {"resident_bytes", resident_bytes, METH_NOARGS, "Of the process."},
        {"trim_heap", trim_heap, METH_NOARGS, "Gives the system what the heap holds idle."},
        {"video_memory", video_memory, METH_VARARGS, "A GPU's budget and use, under Windows."},
        {"list_mappings", list_mappings, METH_NOARGS, "Start, end, offset, inode and path."},
        {"count_loads", count_loads, METH_NOARGS, "Rises whenever a library is loaded."},
        {"list_libraries", list_libraries, METH_NOARGS, "The paths of those that are loaded."},
        {"library_has", library_has, METH_VARARGS, "Whether it, or one it needs, has the symbol."},
        {0},
    };
    PyObject *shares = Py_BuildValue("{sdsdsd}", "values", RC_VALUES_SHARE, "homes", RC_HOMES_SHARE,
                                     "pinning", RC_PINNING_SHARE);
    int status = PyModule_AddObjectRef(module, "RAM_SHARES", shares);
    Py_XDECREF(shares);
    return status < 0 ? -1 : PyModule_AddFunctions(module, functions);
}
