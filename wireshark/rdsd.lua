-- A Wireshark dissector for RDS over TCP, with rdsd's additions. docs/wire.md describes the format,
-- and docs/wireshark.md the use. Wireshark's own "rds" is for InfiniBand, so this one is "rdsd".
--
-- It keeps no state between calls, so a packet reads the same in any order and on any pass.

-- It may be both installed as a plugin and named on the command line.
local found, loaded = pcall(Dissector.get, "rdsd")
if found and loaded then return end

local rdsd = Proto("rdsd", "Reliable Datagram Sockets over TCP")

local TCP_PORT = 16385
local HEADER_LEN, EXTENSIONS_AT, MAP_LEN, DESCRIPTOR_LEN = 48, 32, 8192, 64
local MAX_PAYLOAD, MAX_OPERATION, MAX_BUNDLE = 0x101000, 0x200040, 0x10000
local PING_PORT, PROBE_PORT = 0, 1
local MAP, ACK_REQUIRED, RETRANSMITTED, HEARTBEAT, HEARTBEAT_ANSWER = 0x01, 0x02, 0x04, 0x08, 0x10
local OPERATION, REPORT, UNDELIVERED = 0x20, 0x40, 0x80
local COOKIE, PATHS, GREETING, FLOW, BUNDLE, DIAL = 3, 5, 0x52, 0x53, 0x55, 0x56
-- Where the hidden form of a greeting has its mark.
local HIDDEN_AT = EXTENSIONS_AT + 6
local ASK, GRANT = 1, 2
local WRITE, FETCH_ADD, COMPARE_SWAP, ANSWER = 2, 3, 4, 5

local FLOW_KINDS = { "ask", "grant", "release" }
local OPERATION_KINDS = { "read", "write", "fetch and add", "compare and swap", "answer" }
local STATUSES = { [0] = "success", "remote error", "cancelled", "dropped", "other error" }

-- The types of extension. `fields` divide the body: a name and a size each.
local EXTENSIONS = {
    [1] = { name = "version", size = 4, fields = { { "version", 4 } } },
    [2] = { name = "key used", size = 4, fields = { { "used_key", 4 } } },
    [COOKIE] = { name = "cookie", size = 8, fields = { { "cookie.key", 4 }, { "cookie.offset", 4 } } },
    [4] = { name = "RDMA bytes", size = 8, fields = { { "rdma_bytes", 8 } } },
    [PATHS] = { name = "paths", size = 2, fields = { { "paths", 2 } } },
    [6] = { name = "generation", size = 4, fields = { { "generation", 4 } } },
    [7] = { name = "capabilities", size = 4, fields = { { "capabilities", 4 } } },
    [8] = { name = "numbered paths", size = 1 },
    [9] = { name = "payload checksum", size = 8, fields = { { "payload_checksum", 8 } } },
    [GREETING] = { name = "greeting", size = 12 },
    [FLOW] = { name = "flow control", size = 11 },
    [0x54] = { name = "idle interval", size = 4, fields = { { "idle_interval", 4 } } },
    [BUNDLE] = { name = "bundle", size = 0 },
    [DIAL] = { name = "dial request", size = 2, fields = { { "dial.lane", 1 }, { "dial.path", 1 } } },
}

---------------------------------------------------------------------------------------------------
-- Fields

local fields = {}

local function field(kind, name, label, ...)
    fields[name] = ProtoField[kind]("rdsd." .. name, label, ...)
end

local function bit_field(name, label, mask)
    field("bool", name, label, 8, nil, mask)
end

local extension_names = {}
for number, extension in pairs(EXTENSIONS) do extension_names[number] = extension.name end

field("string", "type", "Type")
field("uint64", "seq", "Sequence")
field("uint64", "ack", "Acknowledgement")
field("uint32", "len", "Payload length")
field("uint16", "srcport", "Source port")
field("uint16", "dstport", "Destination port")
field("uint16", "port", "Source or destination port")
field("uint8", "flags", "Flags", base.HEX)
bit_field("flags.map", "Congestion map", MAP)
bit_field("flags.ack_required", "Acknowledge at once", ACK_REQUIRED)
bit_field("flags.retransmitted", "Retransmitted", RETRANSMITTED)
bit_field("flags.heartbeat", "Heartbeat", HEARTBEAT)
bit_field("flags.heartbeat_answer", "Heartbeat answer", HEARTBEAT_ANSWER)
bit_field("flags.operation", "Operation", OPERATION)
bit_field("flags.report", "Report if undelivered", REPORT)
bit_field("flags.undelivered", "Undelivered", UNDELIVERED)
local FLAG_FIELDS = {
    "map", "ack_required", "retransmitted", "heartbeat", "heartbeat_answer", "operation", "report",
    "undelivered",
}
field("uint8", "credits", "Credits")
field("uint16", "checksum", "Checksum", base.HEX)
field("string", "checksum.status", "Checksum status")

field("uint8", "ext", "Extension", base.HEX, extension_names)
field("uint32", "ext.version", "Version")
field("uint32", "ext.used_key", "Key", base.HEX)
field("uint32", "ext.cookie.key", "Key", base.HEX)
field("uint32", "ext.cookie.offset", "Offset")
field("bytes", "ext.rdma_bytes", "Size and direction")
field("uint16", "ext.paths", "Paths")
field("uint32", "ext.generation", "Generation")
field("uint32", "ext.capabilities", "Capabilities", base.HEX)
field("bytes", "ext.payload_checksum", "Payload checksum (not verified)")
field("uint32", "ext.idle_interval", "Milliseconds between idle heartbeats")
field("uint8", "ext.dial.lane", "Lane")
field("uint8", "ext.dial.path", "Path")

field("string", "greeting", "Greeting form")
field("uint8", "greeting.version", "Version")
field("uint8", "greeting.offers", "Offers", base.HEX)
local OFFERS = { "grants", "lanes", "hidden_form", "tls", "operations", "bundles" }
for index, name in ipairs(OFFERS) do
    bit_field("greeting.offers." .. name, (name:gsub("_", " ")), bit.lshift(1, index - 1))
end
field("uint8", "greeting.lane", "Lane")
field("uint8", "greeting.path", "Path")
field("uint8", "greeting.paths", "Paths wanted")
field("uint32", "greeting.generation", "Sender's generation")
field("uint32", "greeting.peer_generation", "Receiver's generation, as the sender knows it")

field("uint16", "flow.port", "Port")
field("uint32", "flow.need", "Bytes needed")
field("uint32", "flow.wish", "Bytes wished for besides")
field("uint32", "flow.granted", "Bytes granted")

field("uint16", "map.port", "Congested port")
field("uint32", "bundle.count", "Messages in the bundle")
field("none", "message", "Message")
field("uint64", "message.seq", "Sequence")
field("uint32", "message.len", "Length")
field("bytes", "message.data", "Data")

field("uint64", "op.id", "Operation id")
field("uint8", "op.kind", "Kind", base.DEC, OPERATION_KINDS)
bit_field("op.silent", "No message follows", 1)
field("uint8", "op.status", "Status", base.DEC, STATUSES)
field("uint32", "op.key", "Key", base.HEX)
field("uint64", "op.address", "Address")
field("uint32", "op.len", "Length")
field("uint64", "op.add", "Add")
field("uint64", "op.no_carry", "No-carry mask", base.HEX)
field("uint64", "op.compare", "Compare")
field("uint64", "op.swap", "Swap")
field("uint64", "op.compare_mask", "Compare mask", base.HEX)
field("uint64", "op.swap_mask", "Swap mask", base.HEX)
field("bytes", "op.data", "Data")
local OPERANDS = {
    [FETCH_ADD] = { "add", "no_carry" },
    [COMPARE_SWAP] = { "compare", "swap", "compare_mask", "swap_mask" },
}

field("bytes", "continuation", "Continuation")
rdsd.fields = fields

local function problem(name, text, group, severity)
    return ProtoExpert.new("rdsd." .. name, text, expert.group[group], expert.severity[severity])
end

local problems = {
    malformed = problem("malformed", "Malformed frame", "MALFORMED", "ERROR"),
    checksum = problem("bad_checksum", "Bad header checksum", "CHECKSUM", "ERROR"),
    extension = problem("unknown_extension", "Unknown or truncated extension", "UNDECODED", "WARN"),
    partial = problem("partial", "The rest of the frame is not in this packet", "UNDECODED", "NOTE"),
    unframed = problem("unframed", "These bytes follow no header in the capture", "SEQUENCE", "NOTE"),
}
rdsd.experts = problems

---------------------------------------------------------------------------------------------------
-- Finding frames. These work on a Lua string of the captured bytes, with offsets from 0.

local function has(flags, mask)
    return bit.band(flags, mask) ~= 0
end

local function uint(bytes, at, size)
    local value = 0
    for index = at + 1, at + size do value = value * 256 + bytes:byte(index) end
    return value
end

local function is_zero(bytes, from, to)
    return not bytes:sub(from + 1, to):find("[^\0]")
end

-- `extensions` lists the types in order, `offset_of` gives each one's place in the header, and
-- `list_end` is where the list ends or can no longer be followed.
local function read_header(bytes, at)
    local raw = bytes:sub(at + 1, at + HEADER_LEN)
    local header = {
        raw = raw,
        numbered = not is_zero(raw, 0, 8),
        len = uint(raw, 16, 4),
        source = uint(raw, 20, 2),
        destination = uint(raw, 22, 2),
        flags = uint(raw, 24, 1),
        extensions = {},
        offset_of = {},
    }
    local offset = EXTENSIONS_AT
    while offset < HEADER_LEN do
        local kind = uint(raw, offset, 1)
        if not EXTENSIONS[kind] or offset + 1 + EXTENSIONS[kind].size > HEADER_LEN then break end
        table.insert(header.extensions, kind)
        header.offset_of[kind] = header.offset_of[kind] or offset
        offset = offset + 1 + EXTENSIONS[kind].size
    end
    header.list_end = offset
    header.is_probe = header.source == PROBE_PORT and header.destination == PING_PORT
    if header.is_probe and header.offset_of[GREETING] then
        header.greeting = "first"
    elseif header.is_probe and offset < HIDDEN_AT and is_zero(raw, offset, offset + 1)
        and uint(raw, HIDDEN_AT, 1) == GREETING then
        header.greeting = "hidden"
    end
    return header
end

-- The stream has no marker between frames, so a header is known by what every sender leaves zero:
-- the top of the sequence and of the acknowledgement, the credits, and the padding.
local function header_at(bytes, at)
    if at + HEADER_LEN > #bytes or uint(bytes, at, 2) ~= 0 or uint(bytes, at + 8, 2) ~= 0 then
        return nil
    end
    local header = read_header(bytes, at)
    local raw = header.raw
    if not is_zero(raw, 25, header.greeting and 26 or 30) then return nil end
    if header.flags == MAP and header.len > 0 then return header end
    if header.numbered then
        -- Of numbered frames, only the heartbeats of Oracle's kernel have no port.
        local has_port = not is_zero(raw, 20, 24) or has(header.flags, HEARTBEAT + HEARTBEAT_ANSWER)
        return has_port and header or nil
    end
    local is_bare = is_zero(raw, 16, 24) and not has(header.flags, MAP)
    local says_something = not is_zero(raw, 8, 25) or header.offset_of[FLOW] or header.offset_of[DIAL]
    return is_bare and says_something and header or nil
end

local function length_fault(header)
    if header.flags == MAP and header.len ~= MAP_LEN then
        return ("A congestion map has %d bytes instead of %d"):format(header.len, MAP_LEN)
    end
    local limit = has(header.flags, OPERATION) and MAX_OPERATION or MAX_PAYLOAD
    if header.len > limit then
        return ("A payload of %d bytes is over the limit of %d"):format(header.len, limit)
    end
end

-- Searches for where frames begin again. A payload may look like a header, so this asks for more
-- than `header_at`: a sequence or a map, nothing unknown, and a header after it if there is room.
local function find_frame(bytes, from)
    while true do
        local position = bytes:find("\0\0......\0\0......\0", from + 1)
        if not position then return nil end
        local at = position - 1
        local header = header_at(bytes, at)
        if header and (header.numbered or header.flags == MAP) and not length_fault(header)
            and (header.greeting or is_zero(header.raw, header.list_end, HEADER_LEN)) then
            local after = at + HEADER_LEN + header.len
            if after + HEADER_LEN > #bytes or header_at(bytes, after) then return at end
        end
        -- No frame begins with 24 zeros, so most of a run of them can be passed over.
        from = math.max(at + 1, (bytes:find("[^\0]", position) or #bytes) - 24)
    end
end

-- Bytes that begin just inside a header look like one, with the sequence times a power of 256. What
-- gives that away is a frame with the next true sequence, inside the supposed one.
local function begins_inside_header(bytes, header)
    local sequence = uint(bytes, 0, 8)
    local at = sequence > 0 and sequence % 256 == 0 and find_frame(bytes, 1)
    if not at or at >= HEADER_LEN + header.len then return false end
    while sequence % 256 == 0 do
        sequence = sequence / 256
        if uint(bytes, at, 8) == sequence + 1 then return true end
    end
    return false
end

-- Oracle's kernel has another use for the flag, which goes with extensions of its own.
local function is_operation(header)
    return has(header.flags, OPERATION) and (header.extensions[1] or COOKIE) == COOKIE
end

-- The value of rdsd.type.
local function type_of(header)
    local flags, flow = header.flags, header.offset_of[FLOW]
    if flags == MAP then return "map" end
    if header.greeting then return "greeting" end
    if flow then return FLOW_KINDS[uint(header.raw, flow + 1, 1)] or "flow" end
    if header.offset_of[DIAL] then return "dial_request" end
    if has(flags, HEARTBEAT) then return "heartbeat" end
    if has(flags, HEARTBEAT_ANSWER) then return "heartbeat_answer" end
    if not header.numbered then return "ack" end
    if has(flags, UNDELIVERED) then return "undelivered" end
    if is_operation(header) then return "operation" end
    if header.offset_of[BUNDLE] then return "bundle" end
    if header.is_probe then return "probe" end
    if header.destination == PING_PORT then return "ping" end
    if header.source ~= PING_PORT then return "message" end
    return header.destination == PROBE_PORT and "probe_answer" or "pong"
end

---------------------------------------------------------------------------------------------------
-- The header's tree. `frame` is the range of one frame, as far as it was captured. A function that
-- returns text adds that to the frame's summary.

local function malformed(tree, why)
    tree:add_proto_expert_info(problems.malformed, why)
end

local function add_checksum(tree, frame, header)
    local item, status = tree:add(fields.checksum, frame:range(30, 2)), "absent"
    if not is_zero(header.raw, 30, 32) then
        local sum = 0
        for at = 0, HEADER_LEN - 2, 2 do sum = sum + uint(header.raw, at, 2) end
        -- In ones' complement arithmetic, a right sum is a multiple of 0xffff.
        status = sum % 0xffff == 0 and "good" or "bad"
    end
    item:append_text(" [" .. status .. "]")
    item:add(fields["checksum.status"], status):set_generated()
    if status == "bad" then item:add_proto_expert_info(problems.checksum) end
end

local function add_extensions(tree, frame, header)
    local at = EXTENSIONS_AT
    for _, kind in ipairs(header.extensions) do
        local item, part_at = tree:add(fields.ext, frame:range(at, 1)), at + 1
        for _, part in ipairs(EXTENSIONS[kind].fields or {}) do
            item:add(fields["ext." .. part[1]], frame:range(part_at, part[2]))
            part_at = part_at + part[2]
        end
        at = at + 1 + EXTENSIONS[kind].size
    end
    if at < HEADER_LEN and not is_zero(header.raw, at, at + 1) then
        tree:add(fields.ext, frame:range(at, 1)):add_proto_expert_info(problems.extension)
    end
end

local function add_header(tree, frame, header)
    tree:add(fields.seq, frame:range(0, 8))
    tree:add(fields.ack, frame:range(8, 8))
    tree:add(fields.len, frame:range(16, 4))
    tree:add(fields.srcport, frame:range(20, 2))
    tree:add(fields.dstport, frame:range(22, 2))
    tree:add(fields.port, frame:range(20, 2)):set_hidden()
    tree:add(fields.port, frame:range(22, 2)):set_hidden()
    local flags = frame:range(24, 1)
    local item = tree:add(fields.flags, flags)
    for _, name in ipairs(FLAG_FIELDS) do item:add(fields["flags." .. name], flags) end
    tree:add(fields.credits, frame:range(25, 1))
    add_checksum(tree, frame, header)
    add_extensions(tree, frame, header)
end

local function add_greeting(tree, frame, header)
    local mark = header.offset_of[GREETING] or HIDDEN_AT
    local item = tree:add(fields.greeting, frame:range(mark, 1), header.greeting)
    local offers_at, lane_at, generations_at = mark + 1, 26, mark + 2
    if header.greeting == "first" then
        item:add(fields["greeting.version"], frame:range(mark + 1, 1))
        offers_at, lane_at, generations_at = mark + 2, mark + 3, mark + 5
    end
    local offers = frame:range(offers_at, 1)
    local list = item:add(fields["greeting.offers"], offers)
    for _, name in ipairs(OFFERS) do list:add(fields["greeting.offers." .. name], offers) end
    local lane, path = frame:range(lane_at, 1), frame:range(27, 1)
    item:add(fields["greeting.lane"], lane)
    item:add(fields["greeting.path"], path)
    item:add(fields["greeting.paths"], frame:range(28, 1))
    item:add(fields["greeting.generation"], frame:range(generations_at, 4))
    item:add(fields["greeting.peer_generation"], frame:range(generations_at + 4, 4))
    return ("lane=%d path=%d"):format(lane:uint(), path:uint())
end

local function add_flow(tree, frame, header)
    local body = frame:range(header.offset_of[FLOW] + 1, EXTENSIONS[FLOW].size)
    local kind, port, bytes = body:range(0, 1):uint(), body:range(1, 2), body:range(3, 4)
    tree:add(fields["flow.port"], port)
    if kind == ASK then
        tree:add(fields["flow.need"], bytes)
        tree:add(fields["flow.wish"], body:range(7, 4))
    elseif kind == GRANT then
        tree:add(fields["flow.granted"], bytes)
    else
        return ("port=%d"):format(port:uint())
    end
    return ("port=%d bytes=%d"):format(port:uint(), bytes:uint())
end

---------------------------------------------------------------------------------------------------
-- The payload's tree

-- As much of `len` bytes as the frame has, or nil for none.
local function captured(frame, at, len)
    len = math.min(len, frame:len() - at)
    return len > 0 and frame:range(at, len) or nil
end

-- An application's message, whether it is alone, in a bundle or behind an operation. `index` is its
-- place in the frame.
local function add_message(tree, frame, at, len, index)
    local data, sequence = captured(frame, at, len), frame:range(0, 8)
    local item = tree:add(fields.message, data or sequence)
    item:add(fields["message.seq"], sequence, sequence:uint64() + index):set_generated()
    item:add(fields["message.len"], len):set_generated()
    if data then item:add(fields["message.data"], data) end
end

local function add_map(tree, frame)
    local map, ports = captured(frame, HEADER_LEN, MAP_LEN), {}
    for position, byte in (map and map:raw() or ""):gmatch("()([^\0])") do
        for shift = 0, 7 do
            if has(byte:byte(), bit.lshift(1, shift)) then
                table.insert(ports, (position - 1) * 8 + shift)
                tree:add(fields["map.port"], map:range(position - 1, 1), ports[#ports])
            end
        end
    end
    if #ports > 4 then return ("congested=(%d ports)"):format(#ports) end
    return "congested=" .. (#ports == 0 and "none" or table.concat(ports, ","))
end

local function add_bundle(tree, frame, header)
    local at, count, frame_end = HEADER_LEN, 0, HEADER_LEN + header.len
    if header.len > MAX_BUNDLE or has(header.flags, 0xff - ACK_REQUIRED - REPORT) then
        return malformed(tree, "A bundle is over 64 KiB, or has a flag that it may not")
    end
    while at + 2 <= frame:len() do
        local len = frame:range(at, 2):uint()
        if at + 2 + len > frame_end then break end
        add_message(tree, frame, at + 2, len, count)
        at, count = at + 2 + len, count + 1
    end
    if at ~= frame_end and frame:len() == frame_end then
        malformed(tree, "A message runs past the end of its bundle")
    end
    tree:add(fields["bundle.count"], count):set_generated()
    return ("messages=%d"):format(count)
end

local function add_operation(tree, frame, header)
    local data_at = HEADER_LEN + DESCRIPTOR_LEN
    if header.len < DESCRIPTOR_LEN then return malformed(tree, "An operation has no descriptor") end
    if frame:len() < data_at then return nil end
    local descriptor = frame:range(HEADER_LEN, DESCRIPTOR_LEN)
    local function add(name, at, size)
        tree:add(fields["op." .. name], descriptor:range(at, size))
        return descriptor:range(at, size)
    end
    local id, kind = add("id", 0, 8):uint64(), add("kind", 8, 1):uint()
    local summary = ("%s id=%s"):format(OPERATION_KINDS[kind] or "unknown", tostring(id))
    local has_message = false
    if kind == ANSWER then
        summary = summary .. " " .. (STATUSES[add("status", 10, 1):uint()] or "unknown status")
    else
        has_message = not has(add("silent", 9, 1):uint(), 1)
        add("key", 12, 4)
        add("address", 16, 8)
    end
    local len = add("len", 24, 4):uint()
    for index, name in ipairs(OPERANDS[kind] or {}) do add(name, 24 + 8 * index, 8) end

    local data_len = (kind == WRITE or kind == ANSWER) and len or 0
    local left = header.len - DESCRIPTOR_LEN - data_len
    if left < 0 or left > 0 and not has_message then
        return malformed(tree, "An operation's length does not fit its frame")
    end
    local data = captured(frame, data_at, data_len)
    if data then tree:add(fields["op.data"], data) end
    if has_message then add_message(tree, frame, data_at + data_len, left, 0) end
    return summary
end

local function add_lone_message(tree, frame, header)
    add_message(tree, frame, HEADER_LEN, header.len, 0)
end

-- What each type of frame has besides the common header.
local DETAILS = {
    greeting = add_greeting,
    ask = add_flow,
    grant = add_flow,
    release = add_flow,
    map = add_map,
    message = add_lone_message,
    bundle = add_bundle,
    operation = add_operation,
}

---------------------------------------------------------------------------------------------------
-- Frames and segments

-- Returns the frame's summary.
local function add_frame(root, frame, header)
    local tree, kind, fault = root:add(rdsd, frame), type_of(header), length_fault(header)
    tree:add(fields.type, kind):set_generated()
    add_header(tree, frame, header)
    local words = { kind }
    if header.numbered then
        local sequence = tostring(frame:range(0, 8):uint64())
        local form = "%d → %d seq=%s len=%d"
        table.insert(words, form:format(header.source, header.destination, sequence, header.len))
    end
    if not is_zero(header.raw, 8, 16) then
        table.insert(words, "ack=" .. tostring(frame:range(8, 8):uint64()))
    end
    if has(header.flags, RETRANSMITTED) then table.insert(words, "retransmitted") end
    if fault then
        malformed(tree, fault)
    else
        words[#words + 1] = DETAILS[kind] and DETAILS[kind](tree, frame, header)
        if frame:len() < HEADER_LEN + header.len then tree:add_proto_expert_info(problems.partial) end
    end
    local summary = table.concat(words, " ")
    tree:append_text(", " .. summary)
    return summary
end

local function add_continuation(root, range)
    local tree = root:add(rdsd, range):append_text(", continuation")
    tree:add(fields.continuation, range):add_proto_expert_info(problems.unframed)
    return ("continuation len=%d"):format(range:len())
end

-- The fence keeps the text when TCP calls again for the rest of the same packet.
local function set_columns(pinfo, summaries)
    if #summaries == 0 then return end
    local text = table.concat(summaries, "; ", 1, math.min(#summaries, 3))
    if #summaries > 3 then text = ("%s; and %d more"):format(text, #summaries - 3) end
    pinfo.cols.protocol:set("RDS")
    pinfo.cols.info:set("[" .. text .. "] ")
    pinfo.cols.info:fence()
end

local tls = Dissector.get("tls")

local function pass_to_tls(tvb, pinfo, root)
    -- Each nested dissector counts this down, and at zero may not ask TCP for more.
    if pinfo.can_desegment > 0 then pinfo.can_desegment = pinfo.can_desegment + 1 end
    return tls:call(tvb, pinfo, root)
end

local function dissect(tvb, pinfo, root)
    local bytes, at, summaries = tvb:raw(), 0, {}
    -- A TLS record's type and version. An RDS header begins with zeros.
    if bytes:find("^[\20-\23]\3[\0-\4]") then return pass_to_tls(tvb, pinfo, root) end
    local can_wait = pinfo.can_desegment > 0 and #bytes == tvb:reported_len()
    while at < #bytes do
        local header, left = header_at(bytes, at), #bytes - at
        if header and at == 0 and begins_inside_header(bytes, header) then header = nil end
        local len = HEADER_LEN + (header and not length_fault(header) and header.len or 0)
        if len > left and can_wait then
            pinfo.desegment_offset = at
            pinfo.desegment_len = header and len - left or DESEGMENT_ONE_MORE_SEGMENT
            break
        elseif header then
            table.insert(summaries, add_frame(root, tvb(at, math.min(len, left)), header))
        else
            len = (find_frame(bytes, at + 1) or #bytes) - at
            table.insert(summaries, add_continuation(root, tvb(at, len)))
        end
        at = at + len
    end
    set_columns(pinfo, summaries)
    return #bytes
end

-- On another port, a link is known by its first frame: a greeting, or a kernel's probe or map.
local function recognise(tvb, pinfo, root)
    local header = tvb:len() >= HEADER_LEN and header_at(tvb:raw(0, HEADER_LEN), 0)
    if not header then return false end
    local is_probe = header.is_probe and header.len == 0 and (header.greeting or header.offset_of[PATHS])
    local is_map = header.flags == MAP and header.len == MAP_LEN and is_zero(header.raw, 20, 24)
    if not (is_probe or is_map) then return false end
    pinfo.conversation = rdsd
    dissect(tvb, pinfo, root)
    return true
end

rdsd.dissector = dissect
rdsd:register_heuristic("tcp", recognise)
DissectorTable.get("tcp.port"):add(TCP_PORT, rdsd)
