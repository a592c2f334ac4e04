/* For tests only. SHMBUF_CRASH_AT="NAME SIGNAL VISIT" raises that signal on that visit to that
 * crash point. It is read at every visit, so that a process can set it once it is ready. */
#include "shared.h"

#ifdef SHMBUF_CRASH_POINTS
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

void crash_point(const char *name) {
    static _Atomic int visits;
    const char *setting = getenv("SHMBUF_CRASH_AT");
    char wanted[64];
    int signal_number, visit;
    if (setting && sscanf(setting, "%63s %d %d", wanted, &signal_number, &visit) == 3 &&
        strcmp(wanted, name) == 0 && ++visits == visit) {
        raise(signal_number);
    }
}
#endif
