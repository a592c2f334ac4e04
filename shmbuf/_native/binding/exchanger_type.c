/* Exchanger, the native base of an exchange's handle: `ask` and `gather` with no Python frame. */
#include "exports.h"

#include "asking.h"
#include "gathering.h"

static void exchanger_dealloc(Exchanger *self) {
    Py_XDECREF((PyObject *)self->asking);
    Py_XDECREF((PyObject *)self->serving);
    free_instance((PyObject *)self);
}

static PyMethodDef methods[] = {
    {"ask", (PyCFunction)(void (*)(void))exchanger_ask, METH_FASTCALL | METH_KEYWORDS,
     "ask($self, rows, *, timeout=None)\n--\n\n"
     "Sends a request as a client, and waits for its reply. After any error you can call again.\n\n"
     "Args:\n"
     "    rows: An array for each field of the request, with a row for each of this client's\n"
     "        envs. Values are cast as in `Replay.add`.\n"
     "    timeout: The most seconds to wait for the reply, or None for no limit.\n\n"
     "Returns:\n"
     "    A dict with an array for each field of the reply. The arrays are yours to keep.\n\n"
     "Raises:\n"
     "    SchemaError: A name, shape or dtype is wrong. Nothing was sent.\n"
     "    NoFreeLane: Other live clients hold every place, or the one that was asked for.\n"
     "    BadValue: The guard withholds this request or its reply, or has halted the run.\n"
     "    Timeout: No reply came. The request is withdrawn.\n"
     "    PeerDied: The last server died, or the arena's owner did.\n"
     "    Closed: The servers have all left, or the arena was closed."},
    {"gather", (PyCFunction)(void (*)(void))exchanger_gather, METH_FASTCALL | METH_KEYWORDS,
     "gather($self, *, at_least=1, wait=0.0, timeout=None)\n--\n\n"
     "Takes every waiting request as the server, for a ``with`` block that calls ``reply``.\n\n"
     "A block that ends without a reply puts the requests back. While another process is the\n"
     "server, this waits to take over.\n\n"
     "Args:\n"
     "    at_least: How many clients to wait for. It does not wait for those that have been\n"
     "        dead, stopped or gone for half a second.\n"
     "    wait: The most seconds to wait for them, from the first request on.\n"
     "    timeout: The most seconds to wait in all, or None for no limit.\n\n"
     "Returns:\n"
     "    A mapping of contiguous arrays that are yours to keep, with ``envs``, ``fresh`` and\n"
     "    ``reply``. Its rows are in the order of their envs.\n\n"
     "Raises:\n"
     "    BadValue: The guard has halted the run.\n"
     "    Timeout: No request came, or another process is still the server.\n"
     "    PeerDied: The last client died, or the arena's owner did.\n"
     "    Closed: The clients have all left, or the arena was closed."},
    {0},
};

TYPE_SPEC(exchanger_spec, "Exchanger", Exchanger, Py_TPFLAGS_BASETYPE,
          {Py_tp_dealloc, exchanger_dealloc}, {Py_tp_methods, methods});
