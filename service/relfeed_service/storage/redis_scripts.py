"""The Lua scripts of the Redis store, which define its data layout.

A record is the hash `relfeed:{KEY}`, with these fields:

    version, stamp   the end of the log
    first            the version of the first entry, if the log was truncated
    1, 2, ...        the log entries
    blob:NAME        a blob in bucket 1, which is this hash
    bucket:NAME      the number N of the bucket `relfeed:{KEY}:blobs:N` that holds the field `blob:NAME`
    buckets          a JSON array of the bytes in each bucket; format 1 has only bucket 1, and lacks this

Buckets keep each key small enough for a Cluster to migrate it. They share the record's slot and expiry.
An index is the sorted set `relfeed:{KEY}:members`, and the hash `relfeed:{KEY}:sizes` with the total at "".

Lua has no rollback. Redis checks its memory limit only at a script's first write, so a script that starts
with a deletion runs on a full server.
"""

from relfeed_service.storage.store import ENTRY_ID_BYTES

BUCKET_BYTES = 16 << 20

# Every script starts with `local IS_CACHE = ...` and this.
PRELUDE = f"""
local record = KEYS[1]
local CACHE_TTL = 100 * 365 * 86400 * 1000  -- volatile-* policies evict only keys that have an expiry

local function get_bucket_key(bucket)
    return bucket == 1 and record or record .. ':blobs:' .. bucket
end

local function list_keys(sizes)
    local keys = {{record}}
    for bucket = 2, #sizes do
        if sizes[bucket] > 0 then keys[#keys + 1] = get_bucket_key(bucket) end
    end
    return keys
end

-- Return the bucket sizes. While a slot migration has the keys on two nodes, TOUCH fails the script.
local function open_record()
    local sizes = cjson.decode(redis.call('HGET', record, 'buckets') or '[]')
    local keys = list_keys(sizes)
    if #keys > 1 and redis.call('TOUCH', unpack(keys)) < #keys and IS_CACHE then
        redis.call('UNLINK', unpack(keys))  -- a bucket was evicted
        return {{}}
    end
    return sizes
end

local function get_stored_size(key, field)
    return redis.call('HEXISTS', key, field) == 1 and #field + redis.call('HSTRLEN', key, field) or 0
end

local function open_record_for_blob_writes()
    local sizes = open_record()
    if #sizes == 0 then
        sizes[1] = 0
        for _, field in ipairs(redis.call('HKEYS', record)) do
            if field:sub(1, 5) == 'blob:' then sizes[1] = sizes[1] + get_stored_size(record, field) end
        end
    end
    return sizes
end

local function find_bucket(name)
    return tonumber(redis.call('HGET', record, 'bucket:' .. name) or 1)
end

local function read_blob(name)
    return redis.call('HGET', get_bucket_key(find_bucket(name)), 'blob:' .. name)
end

local function delete_blob(sizes, name)
    local bucket, field = find_bucket(name), 'blob:' .. name
    sizes[bucket] = sizes[bucket] - get_stored_size(get_bucket_key(bucket), field)
    redis.call('HDEL', get_bucket_key(bucket), field)
    if bucket > 1 then redis.call('HDEL', record, 'bucket:' .. name) end
end

-- Write to the first bucket with enough space, and then remove the previous value. The sizes are saved for
-- each blob, because a slot migration can fail the script at a new bucket.
local function write_blob(sizes, name, data)
    local field, old_bucket = 'blob:' .. name, find_bucket(name)
    local size, old_size = #field + #data, get_stored_size(get_bucket_key(old_bucket), field)
    sizes[old_bucket] = sizes[old_bucket] - old_size
    local bucket = 1
    while (sizes[bucket] or 0) > 0 and sizes[bucket] + size > {BUCKET_BYTES} do bucket = bucket + 1 end
    local key = get_bucket_key(bucket)
    redis.call('HSET', key, field, data)
    if bucket ~= old_bucket then
        redis.call('HDEL', get_bucket_key(old_bucket), field)
        if bucket > 1 then
            redis.call('HSET', record, 'bucket:' .. name, bucket)
        else
            redis.call('HDEL', record, 'bucket:' .. name)
        end
    end
    if bucket > 1 and (sizes[bucket] or 0) == 0 then
        local ttl = redis.call('PTTL', record)
        if ttl >= 0 then redis.call('PEXPIRE', key, string.format('%d', ttl + 1)) end
    end
    sizes[bucket] = (sizes[bucket] or 0) + size
    redis.call('HSET', record, 'buckets', cjson.encode(sizes))
end

local function set_expiry(sizes, ttl)
    if ttl == '0' and IS_CACHE then ttl = string.format('%d', CACHE_TTL) end
    if ttl == '0' and redis.call('PTTL', record) < 0 then return end
    for _, key in ipairs(list_keys(sizes)) do
        if ttl == '0' then redis.call('PERSIST', key) else redis.call('PEXPIRE', key, ttl) end
    end
end

local function get_ttl()
    local ttl = redis.call('PTTL', record)
    return ttl > CACHE_TTL / 2 and -1 or ttl
end

local function is_log_end(version, entry_id)
    local log_end = redis.call('HMGET', record, 'version', 'stamp')
    return (log_end[1] or '0') == version and (log_end[2] or '') == entry_id
end

local function has_entry(version, entry_id)
    return is_log_end(version, entry_id)
        or (redis.call('HGET', record, version) or ''):sub(1, {ENTRY_ID_BYTES}) == entry_id
end

-- WAIT covers the replication stream up to the connection's last write, so a script that changes nothing
-- must still write. The first command lifts the memory limit.
local function write_barrier()
    redis.call('HDEL', record, 'barrier')
    redis.call('HSET', record, 'barrier', '')
    redis.call('HDEL', record, 'barrier')
end
"""

# ARGV: version, entry_id. Returns the TTL, the end, whether from the start, and the entries.
READ_LOG = """
open_record()
local log = redis.call('HMGET', record, 'version', 'stamp', 'first')
if not log[1] then return false end
local is_known = ARGV[1] ~= '0' and has_entry(ARGV[1], ARGV[2])
local reply = {get_ttl(), log[1], log[2], is_known and 0 or 1}
for version = is_known and ARGV[1] + 1 or tonumber(log[3] or 1), tonumber(log[1]) do
    reply[#reply + 1] = redis.call('HGET', record, version)
end
return reply
"""

CONFIRM_AND_READ_LOG = "write_barrier()" + READ_LOG

READ_LOG_ENDS = """
open_record()
local log = redis.call('HMGET', record, 'version', 'stamp', 'first')
if not log[1] then return false end
local first = log[3] or '1'
local reply = {get_ttl(), log[1], log[2], 1, redis.call('HGET', record, first)}
if first ~= log[1] then reply[6] = redis.call('HGET', record, log[1]) end
return reply
"""

HAS_RECORD = "open_record() return redis.call('EXISTS', record)"

# ARGV: version, entry_id, entry, ttl, required_blob, truncate
APPEND_ENTRY = f"""
local sizes = open_record()
if not is_log_end(ARGV[1], ARGV[2]) then return 0 end
if ARGV[5] ~= '' and get_stored_size(get_bucket_key(find_bucket(ARGV[5])), 'blob:' .. ARGV[5]) == 0 then
    return 0
end
local version = ARGV[1] + 1
redis.call('HSET', record, version, ARGV[3], 'version', version, 'stamp', ARGV[3]:sub(1, {ENTRY_ID_BYTES}))
if ARGV[6] == '1' then
    for old_version = tonumber(redis.call('HGET', record, 'first') or 1), version - 1 do
        redis.call('HDEL', record, old_version)
    end
    redis.call('HSET', record, 'first', version)
end
set_expiry(sizes, ARGV[4])
return 1
"""

# ARGV: version, entry_id
CONFIRM_DURABILITY = "write_barrier() return (ARGV[1] == '0' or has_entry(ARGV[1], ARGV[2])) and 1 or 0"

# ARGV: version, entry_id, ttl
SET_EXPIRY = """
local sizes = open_record()
if is_log_end(ARGV[1], ARGV[2]) then set_expiry(sizes, ARGV[3]) end
"""

# KEYS: record, members
DELETE_RECORD = """
if redis.call('EXISTS', KEYS[2]) == 1 then return 0 end
local keys = list_keys(open_record())
write_barrier()
redis.call('UNLINK', unpack(keys))
return 1
"""

# ARGV: staged_ttl, then a name and data for each blob
PUT_BLOBS = """
local sizes = open_record_for_blob_writes()
for index = 2, #ARGV, 2 do write_blob(sizes, ARGV[index], ARGV[index + 1]) end
if redis.call('HEXISTS', record, 'version') == 0 then set_expiry(sizes, ARGV[1]) end
"""

# ARGV: names
GET_BLOBS = """
open_record()
local blobs = {}
for index, name in ipairs(ARGV) do blobs[index] = read_blob(name) end
return blobs
"""

# ARGV: a name, an expected prefix and data for each blob
SWAP_BLOBS = """
local sizes, is_complete = open_record_for_blob_writes(), 1
write_barrier()
for index = 1, #ARGV, 3 do
    local blob, prefix = read_blob(ARGV[index]), ARGV[index + 1]
    if blob and blob:sub(1, #prefix) == prefix then
        write_blob(sizes, ARGV[index], ARGV[index + 2])
    else
        is_complete = 0
    end
end
return is_complete
"""

LIST_BLOB_NAMES = """
open_record()
local names = {}
for _, field in ipairs(redis.call('HKEYS', record)) do
    names[#names + 1] = field:match('^blob:(.*)') or field:match('^bucket:(.*)')
end
return names
"""

# ARGV: version (empty for any), entry_id, names
DELETE_BLOBS = """
local sizes = open_record_for_blob_writes()
if ARGV[1] ~= '' and not is_log_end(ARGV[1], ARGV[2]) then return 0 end
write_barrier()
redis.call('HSET', record, 'buckets', cjson.encode(sizes))
for index = 3, #ARGV do delete_blob(sizes, ARGV[index]) end
redis.call('HSET', record, 'buckets', cjson.encode(sizes))
if redis.call('HLEN', record) == 1 then redis.call('UNLINK', record) end
return 1
"""

# Moves a few blobs out of an oversized format 1 hash. Returns whether it moved any.
SPLIT_RECORD = f"""
local sizes, moved_bytes = open_record_for_blob_writes(), 0
if sizes[1] <= {BUCKET_BYTES} then return 0 end
for _, field in ipairs(redis.call('HKEYS', record)) do
    if field:sub(1, 5) == 'blob:' and sizes[1] > {BUCKET_BYTES} and moved_bytes < {BUCKET_BYTES // 4} then
        local previous_size = sizes[1]
        write_blob(sizes, field:sub(6), redis.call('HGET', record, field))
        moved_bytes = moved_bytes + previous_size - sizes[1]
    end
end
return moved_bytes > 0 and 1 or 0
"""

# KEYS: sizes, members. ARGV: member, size, limit (empty for none)
ADD_MEMBER = """
local growth = ARGV[2] - (redis.call('HGET', KEYS[1], ARGV[1]) or 0)
local total = (redis.call('HGET', KEYS[1], '') or 0) + growth
if ARGV[3] ~= '' and growth > 0 and total > tonumber(ARGV[3]) then return 0 end
if growth <= 0 then redis.call('ZREM', KEYS[2], '') end  -- lifts the memory limit
redis.call('HSET', KEYS[1], ARGV[1], ARGV[2], '', string.format('%d', total))
redis.call('ZADD', KEYS[2], 0, ARGV[1])
return 1
"""

# KEYS: sizes, members. ARGV: member
REMOVE_MEMBER = """
local size = redis.call('HGET', KEYS[1], ARGV[1])
if size then
    redis.call('HDEL', KEYS[1], ARGV[1])
    redis.call('HINCRBY', KEYS[1], '', string.format('%d', -size))
    if redis.call('HLEN', KEYS[1]) == 1 then redis.call('UNLINK', KEYS[1]) end
end
redis.call('ZREM', KEYS[2], ARGV[1])
return size
"""

# ARGV: after, count
LIST_MEMBERS = "return redis.call('ZRANGEBYLEX', KEYS[1], '(' .. ARGV[1], '+', 'LIMIT', 0, ARGV[2])"

GET_TOTAL_SIZE = "return redis.call('HGET', KEYS[1], '') or 0"

# Fails on a replica and on a full server.
PROBE_WRITE = "redis.call('SET', KEYS[1], '') redis.call('DEL', KEYS[1])"
