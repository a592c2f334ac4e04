#include "exchanger.h"

uint64_t ns_after(uint64_t start_ns, double seconds) {
    return seconds < 1e9 ? start_ns + (uint64_t)(seconds * 1e9) : UINT64_MAX;
}

double seconds_left(const struct patience *patience) {
    return (double)(patience->end_ns - MIN(clock_ns(), patience->end_ns)) / 1e9;
}

bool parse_seconds(Exchanger *self, const char *name, PyObject *given, double *seconds) {
    int overflow;
    *seconds = PyFloat_CheckExact(given)  ? PyFloat_AsDouble(given)
               : PyLong_CheckExact(given) ? (double)PyLong_AsLongLongAndOverflow(given, &overflow)
                                          : -1;
    if (*seconds >= 0) {
        return true;
    }
    PyObject *checked = PyObject_CallMethod((PyObject *)self, "_seconds", "sO", name, given);
    *seconds = checked ? PyFloat_AsDouble(checked) : 0;
    Py_XDECREF(checked);
    return !PyErr_Occurred();
}

bool begin_waiting(Exchanger *self, PyObject *timeout, struct patience *patience) {
    double seconds = INFINITY;
    if (timeout != Py_None && !parse_seconds(self, "timeout", timeout, &seconds)) {
        return false;
    }
    uint64_t now_ns = clock_ns(), end_ns = ns_after(now_ns, seconds);
    *patience = (struct patience){timeout, now_ns, end_ns, MIN(end_ns, now_ns + LONGEST_SLEEP_NS)};
    return true;
}

bool is_time_to_look(struct patience *patience) {
    if (patience->now_ns < patience->look_ns) {
        return false;
    }
    patience->look_ns = MIN(patience->end_ns, patience->now_ns + LONGEST_SLEEP_NS);
    return true;
}

PyObject *has_expired(const struct patience *patience) {
    return patience->now_ns >= patience->end_ns ? Py_True : Py_False;
}

uint64_t wait_until(Exchange *core, word *signal, uint64_t seen, struct condition condition,
                    struct patience *patience, uint64_t until_ns) {
    uint64_t waited_ns, most_ns = until_ns - MIN(patience->now_ns, until_ns);
    RUN_ENDPOINT(&core->endpoint, true,
                 waited_ns = signal_wait_for(signal, seen, condition, most_ns));
    patience->now_ns += waited_ns;
    return waited_ns;
}

bool may_wait_again(Exchange *core, struct patience *patience) {
    bool raised = PyErr_CheckSignals() < 0;
    patience->now_ns = clock_ns();
    return !raised && endpoint_is_open(&core->endpoint);
}

bool may_go_on(Exchange *core, PyObject *result) {
    Py_XDECREF(result);
    return result && endpoint_is_open(&core->endpoint);
}

bool goes_straight(Exchange *core, uint64_t *due_ns) {
    return endpoint_admits(&core->endpoint, due_ns, false) &&
           !findings_halted(core->exchange.findings);
}

bool set_route(Exchange **route, PyObject *joined, size_t *number) {
    Exchange *core, *old = *route;
    if (!joined || !PyArg_ParseTuple(joined, "O!n", exchange_type, &core, number)) {
        Py_XDECREF(joined);
        return false;
    }
    *route = (Exchange *)Py_NewRef((PyObject *)core);
    Py_XDECREF((PyObject *)old);
    Py_DECREF(joined);
    return true;
}

bool parse_keywords(const char *function, const char *const *names, PyObject *const *args,
                    PyObject *keys, PyObject **values) {
    for (Py_ssize_t i = 0; keys && i < PyTuple_Size(keys); i++) {
        PyObject *key = PyTuple_GetItem(keys, i);
        size_t index = 0;
        while (names[index] && PyUnicode_CompareWithASCIIString(key, names[index])) {
            index++;
        }
        if (!names[index]) {
            PyErr_Format(PyExc_TypeError, "%s() got an unexpected keyword argument %R", function,
                         key);
            return false;
        }
        values[index] = args[i];
    }
    return true;
}
