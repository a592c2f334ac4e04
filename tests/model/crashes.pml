/* A STEP is one access to shared memory, and the process may die just before it. Its successor
 * starts at `successor`. Being stopped needs no model: any process may be left unscheduled. */
#ifdef CRASHES
byte crashes;
#define DIE atomic { crashes < CRASHES -> crashes++; goto successor }
#else
#define DIE atomic { true -> goto successor } /* any number of times */
#endif

#define STEP(action) if :: d_step { action } :: DIE fi
#define MAX(a, b) ((a) > (b) -> (a) : (b))
