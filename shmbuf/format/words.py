"""The 64-bit words and the lock bytes that peers share. A test holds the C against these.

A word is named by its index in its block. Words that different peers write lie in different cache
lines, of eight words each.
"""

# The arena's control block.
CONTROL_BYTES = 512
ENDED = 0  # read by every add, so it has a cache line to itself
READ_EPOCH = 1  # see _native/memory/readers.h
LAST_TICKET = 8
OWNER_TICKET = 9
PAGES_STAY = 11  # 1 if the kernel cannot free pages here, so elastic buffers must not grow
GUARD_RESTARTS = 10
FAILED_WORKERS = 12  # the owner's child processes that failed before they joined
STORE_BYTES = 13  # all that its store takes on disk
DUMP_HOLDER = 16
DUMP_FINISHED = 17
DUMP_NEXT_EVENT = 18
DUMP_WRITER = 19
DUMP_PROGRESS = 20
CHECKPOINT_ASK_SIGNAL = 24  # see persistence/checkpoint/requests.py
CHECKPOINTS_ASKED = 25
OPENING = 26  # 1 during a resume, until the store has been cut back. Nobody may attach then.
CHECKPOINT_ANSWER_SIGNAL = 32
CHECKPOINT_OFFER = 33
CHECKPOINT_MADE = 34
CHECKPOINT_FAILED = 35
# The values of ENDED.
ENDED_IN_ORDER = 1
ENDED_BY_ERROR = 2

# The bytes of the file that are locked. Byte n is the peer with ticket n.
TICKET_LIMIT = 1 << 30
OWNER_BYTE = TICKET_LIMIT
GUARD_BYTE = TICKET_LIMIT + 1
NAME_BYTE = TICKET_LIMIT + 2  # held while the name is checked and removed
PENDING_BYTE = TICKET_LIMIT + 3  # held while an anonymous arena is being made

# An entry in the table of peers.
PEER_BYTES = 256
PEER_TICKET = 0
PEER_PID = 1
PEER_PID_NAMESPACE = 2
PEER_JOINED_NS = 3
PEER_IS_GUARD = 4
PEER_READS = 5  # two words: its reads in flight, by epoch; see _native/memory/readers.h
PEER_HANDLES = 7  # a bit for each buffer that it has a handle of; see peers/newcomers.py
PEER_STEPS = 8  # seven words of its step tracker
PEER_ROLES = 15  # a bit for each buffer that it has written or read
PEER_LIMITS = 16  # the owner's tightest limits
PEER_LIMIT_COUNT = 3
PEER_LIMIT_STRUCT = "<24sQQ"  # name, cap, used

# The log of bad values: its words, the first event, and the latest.
GUARD_MODE = 0
HALTED = 1
EVENT_COUNT = 8
FIRST_EVENT = 16
LATEST_EVENTS = 24
EVENT_BYTES = 64
FINDINGS_KEPT = 1024
FINDINGS_BYTES = 8 * LATEST_EVENTS + EVENT_BYTES * FINDINGS_KEPT
# The values of GUARD_MODE.
GUARD_OFF = 0
GUARD_OBSERVE = 1
GUARD_QUARANTINE = 2
GUARD_HALT = 3

# A note: JSON, after its length and its CRC-32.
NOTE_BYTES = 16384
NOTE_STRUCT = "<II"

# A buffer's control block, which has the size of the arena's.
DATA_SIGNAL = 0
ROOM_SIGNAL = 8
DELIVERED = 16
READERS_WAITED_NS = 17
STALE = 18
QUARANTINED = 19
LATE_UPDATES = 20
GRANT = 21  # 1 if a sampler lets paced writers add one step beyond the tolerance
MASKED_ENVS = 23
WRITTEN = 24
DROPPED = 25
WRITERS_WAITED_NS = 26
FINDINGS = 32
MISSED = 33
SCANNED = 34
HOLDER = 40  # the ticket of the sampler by priority, the publisher, or the server
TOP_LEAF = 41
QUEUE_SINCE = 48  # under pacing, the sampler that has waited longest
QUEUE_ROWS = 49
QUEUE_SEEN = 50
NEXT_BLOCK = 56  # the cursors of a pool
NEXT_LOG_BLOCK = 57
UPDATE_PAUSE_NS = 60  # how long a reader that cannot finish a copy asks an updater to pause
# The words of an elastic buffer. The owner's memory monitor writes those up to GIVEN_BACK, and
# writers the rest.
CUSHION = 44
MOUNT_CUSHION = 45
CEILING = 46  # the most bytes that it may grow to, by limits that only the owner sees
RETIREMENTS = 47
ROOM = 52  # the bytes that it could still grow by
BINDING = 53  # three words: the name of the limit that sets ROOM
GIVEN_BACK = 59
LOG_SHORTAGE = 58  # the bytes of log for which rows were evicted early
ROOM_WANTED = 61  # the bytes that writers need, to keep a stated capacity
OPEN_BLOCKS = 62  # how many of a pool's headers have memory, once it has grown
OPEN_LOG_BLOCKS = 63
OPEN_CACHE_BLOCKS = 30
# With a store. See _native/replay/cache.h.
DISK_ERROR = 1  # 0, or why rows cannot be written now; see support/disk_errors.py
FLUSH_SIGNAL = 27  # writers wake the flusher
UNWRITTEN_CREDIT = 28  # the bytes that writers may take before they count the unwritten ones again
NEXT_CACHE_BLOCK = 29
DISK_BYTES = 35  # the owner writes these five
DISK_PINNED_BYTES = 36  # that only checkpoints need
DISK_DURABLE_NS = 37  # the rows added before this monotonic time would survive a crash
DISK_DURABLE_ROWS = 38  # the sum of the lanes' ends in the head
NEWEST_SEGMENT = 39
HARD_CEILING = 43  # as CEILING, for memory that it cannot do without; 0 if none is known

# An entry in a table of roles is `ticket << ROLE_BITS | state`.
ROLE_BITS = 2
ROLE_ACTIVE = 1
ROLE_LEFT = 2
ROLE_RELEASED = 3  # by a peer that may take one again

# A lane. LANE_COMMITTED is a position and two tallies of invalid rows.
LANE_BYTES = 256
LANE_FLOOR = 0
LANE_EARLY_FLOOR = 1
LANE_RESERVING = 2
LANE_CACHE_FLOOR = 4
LANE_WRITTEN = 5
LANE_COMMITTED = 8
LANE_INVALID_END = 13
LANE_LOG_BLOCK = 14
LANE_BREAKS = 15
LANE_SCANNED_END = 16
LANE_BAD_END = 17
LANE_SYNCED = 24
LANE_LEAVES_END = 25
POSITION_LIMIT = 1 << 53
TREE_FAN_OUT = 16
PENDING_HEAD_BYTES = 64  # before the next values of its newest step

# A unit of a pool: a block of rows, or of the log. See _native/replay/pool.h.
BLOCK_BYTES = 64
UNIT_LOCK = 0
UNIT_OWNER = 1
BLOCK_INVALID_BEFORE = 2
BLOCK_RETIREMENTS = 3
BLOCK_CLEARED = 4
LOG_BLOCK_USED = 2
LOG_BLOCK_FIRST = 3
LOG_ALIGNMENT = 8
REFERENCE_OFFSET_BITS = 48  # above them, a bit for each check that the compressed value fails
ENTRY_HEAD_BYTES = 16  # u32 each: size, distance back to its key, checksum, stamp
LOCK_TICKET_BITS = 31  # its holder's ticket or, from TICKET_LIMIT on, a stamp
OWNER_LANE_BITS = 10
OWNER_PRESENT = 1 << 63
OWNER_RESERVED = 1

# What one of several samplers shares. See _native/replay/shared_leaves.h.
SAMPLER_BYTES = 64
SAMPLER_HOLDER = 0
SAMPLER_LISTED = 1
SAMPLER_SETTLED = 2

# A row's update, and an updater's journal. See _native/replay/updates.h.
UPDATE_HEAD_BYTES = 16  # a state and a stamp
UPDATE_JOURNAL_BITS = 8
UPDATE_IS_BAD = 1 << 63
JOURNAL_HEAD_BYTES = 24  # these two words, and a stamp
JOURNAL_HOLDER = 0
JOURNAL_TARGET = 1

# The bits of a row's flags.
ROW_INVALID = 1
ROW_CUT = 2
ROW_STARTS = 4
ROW_ENDS = 8
ROW_REPORTED = 16
ROW_BREAKS = 32
ROW_JUMPS = 64

# The state of each copy of weights. See _native/weights.h.
WEIGHTS_COPIES = 3
COPY_STATE_BYTES = 64
COPY_STAMP = 0
COPY_PINS = 1
COPY_SINCE = 2
COPY_EXPIRES_NS = 3

# A ring's slot.
SLOT_STATE_BYTES = 128
SLOT_STATE = 0
SLOT_SEQUENCE = 1
SLOT_VERSION = 2
SLOT_WRITER = 3
SLOT_TICKET = 4
SLOT_SERIAL = 5
SLOT_PUBLISHED = 6
SLOT_REPORTED = 7
SLOT_VERDICT = 8
SLOT_SETTLED = 9
# Its phases.
SLOT_FREE = 0
SLOT_WRITING = 1
SLOT_FILLED = 2
SLOT_READING = 3

# The start of a client's slot in an exchange, and of its reply. See _native/exchange/exchange.h.
PLACE_BYTES = 72
PLACE_HEARD_NS = 0
PLACE_RECEIVED = 1
PLACE_WAITED_NS = 2
PLACE_ASKED = 8
REPLY_HEAD_BYTES = 16
REPLY_ANSWERED = 0
REPLY_SIGNAL = 1
# The flags of PLACE_ASKED, below the request's number.
ASKED_POSTED = 1
ASKED_SCANNED = 2
ASKED_FOLLOWS = 4
ASKED_NUMBER_SHIFT = 3


def slot_state(generation: int, holder: int, phase: int) -> int:
    return generation << 32 | holder << 2 | phase
