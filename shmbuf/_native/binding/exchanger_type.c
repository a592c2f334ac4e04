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
     "    BadValue: The guard found a bad value in this request or its reply, or has halted the\n"
     "        run.\n"
     "    Timeout: No reply came in time. The request is withdrawn.\n"
     "    PeerDied: The last server died, or the arena's owner did.\n"
     "    Closed: The servers have all left, or the arena was closed.\n\n"
     "Example:\n"
     "    A thread stands in for the server's process here.\n\n"
     "    >>> import threading\n"
     "    >>> request, reply = {'obs': shmbuf.Field(3)}, {'action': shmbuf.Field()}\n"
     "    >>> spec = shmbuf.ExchangeSpec(request, reply, clients=1, envs_per_client=2)\n"
     "    >>> def serve(exchange):\n"
     "    ...     with exchange.gather() as requests:\n"
     "    ...         requests.reply({'action': requests['obs'].sum(axis=1)})\n"
     "    >>> with shmbuf.allocate(None, {'actions': spec}) as arena:\n"
     "    ...     server = threading.Thread(target=serve, args=[arena.exchange()])\n"
     "    ...     server.start()\n"
     "    ...     arena.exchange().ask({'obs': np.ones((2, 3))})['action'].tolist()\n"
     "    ...     server.join()\n"
     "    [3.0, 3.0]"},
    {"gather", (PyCFunction)(void (*)(void))exchanger_gather, METH_FASTCALL | METH_KEYWORDS,
     "gather($self, *, at_least=1, wait=0.0, timeout=None)\n--\n\n"
     "Takes every waiting request as the server, for a ``with`` block that calls ``reply``.\n\n"
     "A block that ends without a reply puts the requests back. While another process is the\n"
     "server, this waits to take over.\n\n"
     "Args:\n"
     "    at_least: How many clients to wait for. It does not wait for those that have been\n"
     "        dead, stopped or gone for half a second.\n"
     "    wait: The most seconds to wait for that many clients, once the first request has come.\n"
     "        After that, the requests that are there are returned.\n"
     "    timeout: The most seconds to wait in all, or None for no limit.\n\n"
     "Returns:\n"
     "    A mapping with a contiguous array for each field. The arrays are yours to keep.\n"
     "    Its ``envs`` has each row's env, in rising order. Its ``fresh`` is True for the rows\n"
     "    whose recurrent state must be reset. Its ``reply`` answers all the requests.\n\n"
     "Raises:\n"
     "    BadValue: The guard has halted the run.\n"
     "    Timeout: No request came in time, or another process is still the server.\n"
     "    PeerDied: The last client died, or the arena's owner did.\n"
     "    Closed: The clients have all left, or the arena was closed.\n\n"
     "Example:\n"
     "    A thread stands in for the client's process here.\n\n"
     "    >>> import threading\n"
     "    >>> request, reply = {'obs': shmbuf.Field(3)}, {'action': shmbuf.Field()}\n"
     "    >>> spec = shmbuf.ExchangeSpec(request, reply, clients=4, envs_per_client=2)\n"
     "    >>> with shmbuf.allocate(None, {'actions': spec}) as arena:\n"
     "    ...     ask = arena.exchange(client=3).ask\n"
     "    ...     client = threading.Thread(target=ask, args=[{'obs': np.ones((2, 3))}])\n"
     "    ...     client.start()\n"
     "    ...     with arena.exchange().gather() as requests:\n"
     "    ...         print(requests.envs, requests.fresh)\n"
     "    ...         requests.reply({'action': requests['obs'].sum(axis=1)})\n"
     "    ...     client.join()\n"
     "    [6 7] [ True  True]"},
    {0},
};

TYPE_SPEC(exchanger_spec, "Exchanger", Exchanger, Py_TPFLAGS_BASETYPE,
          {Py_tp_dealloc, exchanger_dealloc}, {Py_tp_methods, methods});
