-- slurm-power's job-submit filter, for Lua 5.1 to 5.4. `slurm-power install` fills in the settings.
--
-- Add one line to the end of job_submit.lua (before its last `return`, if it has one):
--
--     pcall(dofile, "/usr/local/lib/slurm-power/filter.lua")
--
-- The file is read once, when slurmctld loads job_submit.lua. It wraps the site's slurm_job_submit, which
-- runs first, since that may choose the partition or QOS. Each job then costs only table look-ups; the
-- prioritizer's small table of first site factors is read from the run folder at most every two seconds.
-- It also wraps slurm_job_modify, which Slurm calls under its lock, before it changes anything.

local settings = { mode = "off", options = {}, overrides = {}, rules = {} } --[[@SETTINGS@]]

local TIER_NAMES = { "flexible", "normal", "critical" }
local TIERS = { flexible = 1, normal = 2, critical = 3 }
local WATTS_PER_UNIT = { [""] = 1, w = 1, W = 1, kw = 1e3, kW = 1e3, Kw = 1e3, KW = 1e3, MW = 1e6, Mw = 1e6 }

-- sbatch prints this number's text below our message: "Invalid generic resource (gres) specification".
local REFUSED = slurm.ESLURM_INVALID_GRES or 2072

local function option_text(job, option)
    local prefix, value = option.variable .. "=", nil
    local entries = job.spank_job_env
    for i = 0, (job.spank_job_env_size or 0) - 1 do
        local entry = entries[i]
        if entry and entry:sub(1, #prefix) == prefix then
            value = entry:sub(#prefix + 1)
        end
    end
    return value
end

-- Slurm puts these in the prolog's environment. If Linux then refuses to start it, Slurm drains the node.
local MAX_OPTION_BYTES = 128000
local BYTES_PER_VARIABLE = 16 -- its prefix, end and pointer

local function option_bytes(job)
    local total, entries = 0, job.spank_job_env
    for i = 0, (job.spank_job_env_size or 0) - 1 do
        total = total + #(entries[i] or "") + BYTES_PER_VARIABLE
    end
    return total
end

local function shown(text)
    return (text:sub(1, 40):gsub("[^\32-\126]", "?")) .. (#text > 40 and "..." or "")
end

local function mode_in(partition)
    local mode = settings.mode
    for _, override in ipairs(settings.overrides) do
        if not override.partitions or override.partitions[partition] then
            mode = override.mode
        end
    end
    return mode
end

-- The same steps as Caps.bounds in slurm_power/config/caps.py.
local function bounds_for(names)
    local bounds = { default_tier = "normal", max_tier = "normal", place = "" }
    for _, rule in ipairs(settings.rules) do
        local matches, place = true, {}
        for _, key in ipairs({ "partition", "qos", "account" }) do
            if rule[key] then
                matches = matches and rule[key][key == "partition" and names[key] or names[key]:lower()]
                place[#place + 1] = (key == "qos" and "QOS" or key) .. " " .. names[key]
            end
        end
        if matches then
            bounds.min_w = rule.min_w or bounds.min_w
            bounds.max_w = rule.max_w or bounds.max_w
            bounds.default = rule.default or bounds.default
            bounds.default_tier = rule.default_tier or bounds.default_tier
            if rule.default_tier and TIERS[rule.default_tier] > TIERS[bounds.max_tier] then
                bounds.max_tier = rule.default_tier
            end
            bounds.max_tier = rule.max_tier or bounds.max_tier
            if bounds.min_w and bounds.max_w and bounds.min_w > bounds.max_w then
                bounds.min_w = bounds.max_w
            end
            if #place > 0 then
                bounds.place = " for " .. table.concat(place, ", ")
            end
        end
    end
    return bounds
end

-- Returns the number and whether it is a percentage, or nothing. The same forms as units.parse_amount.
local function parse_amount(text)
    local whole, fraction, unit = text:match("^%s*(%d+)(%.?%d*)%s*([%a%%]*)%s*$")
    if not whole or #whole > 12 or #fraction > 13 or fraction == "." then
        return nil
    end
    local number = tonumber(whole .. fraction)
    if unit == "%" then
        return number > 0 and number <= 100 and number or nil, true
    end
    return WATTS_PER_UNIT[unit] and number * WATTS_PER_UNIT[unit], false
end

local function allowed_range(bounds)
    if bounds.min_w and bounds.max_w then
        return string.format("ask for %.0fW to %.0fW", bounds.min_w, bounds.max_w)
    elseif bounds.max_w then
        return string.format("ask for at most %.0fW", bounds.max_w)
    end
    return bounds.min_w and string.format("ask for at least %.0fW", bounds.min_w) or "write it like 450W"
end

local function power_problem(text, asked, bounds)
    local number, is_percent = parse_amount(#text <= 64 and text or "")
    if not number or number == 0 then
        return asked .. " is not a power; " .. allowed_range(bounds) .. ", or a percentage up to 100%"
    end
    if is_percent and not bounds.max_w then
        return nil -- Only the node knows what it is a percentage of.
    end
    local watts = math.floor((is_percent and bounds.max_w * number / 100 or number) + 1e-6)
    if is_percent then
        asked = asked .. string.format(" (%.0fW)", watts)
    end
    if bounds.min_w and watts < bounds.min_w then
        return asked .. " is below the minimum" .. bounds.place .. "; " .. allowed_range(bounds)
    elseif bounds.max_w and watts > bounds.max_w then
        return asked .. " is above the maximum" .. bounds.place .. "; " .. allowed_range(bounds)
    end
end

local function tier_problem(text, asked, bounds)
    local rank, top = TIERS[#text <= 64 and text:lower():match("^%s*(.-)%s*$")], TIERS[bounds.max_tier]
    if not rank or rank > top then
        local cause = rank and " is not allowed" .. bounds.place or " is not a tier"
        return asked .. cause .. "; ask for " .. table.concat(TIER_NAMES, " or ", 1, top)
    end
end

-- By flag, for the options of slurm_power/config/job_options.py. Each gets the user's text, the option as a message
-- quotes it, and the job's bounds. It returns what is wrong, or nothing. An option with no check is left to the node.
local CHECKS = { ["gpu-power"] = power_problem, ["power-tier"] = tier_problem }

local function first_problem(texts, bounds)
    for _, option in ipairs(settings.options) do
        local text, check = texts[option.flag], CHECKS[option.flag]
        local problem = text and check and check(text, "--" .. option.flag .. "=" .. shown(text), bounds)
        if problem then
            return problem
        end
    end
end

local function partitions_of(job, partitions)
    local names = {}
    for name in (job.partition or ""):gmatch("[^,]+") do
        names[#names + 1] = name
    end
    for name, partition in pairs(#names == 0 and partitions or {}) do
        if partition.flag_default == 1 then
            names[1] = name
        end
    end
    return #names > 0 and names or { "" }
end

local function wants_gpus(job)
    for _, field in ipairs({ "tres_per_job", "tres_per_node", "tres_per_socket", "tres_per_task" }) do
        local request = job[field] or ""
        if request:find("gpu", 1, true) or request:find("shard", 1, true) then
            return true
        end
    end
end

-- So that `scontrol show job` and sacct show the cap, the default included. Never over another's comment.
local function note_cap(job, power, tier, bounds)
    local is_free = not settings.leaves_comment and (job.admin_comment or "") == ""
    if is_free and (power or tier or bounds.default) and wants_gpus(job) then
        power = power or bounds.default
        tier = tier and tier:lower() or TIER_NAMES[math.min(TIERS[bounds.default_tier], TIERS[bounds.max_tier])]
        job.admin_comment = (power and "gpu-power=" .. power:gsub("%s", "") .. " " or "")
            .. "power-tier=" .. tier:gsub("%s", "")
    end
end

local function check(job, partitions)
    if option_bytes(job) > MAX_OPTION_BYTES then
        slurm.log_user("slurm-power: %s", "the job's SPANK options come to over 128 kB; shorten them")
        return REFUSED
    end
    local texts = {}
    for _, option in ipairs(settings.options) do
        texts[option.flag] = option_text(job, option)
    end
    local names = { qos = job.qos or job.default_qos or "", account = job.account or job.default_account or "" }
    local candidates = partitions_of(job, partitions)
    -- The job may start in any of its partitions, so the request must suit them all.
    for _, partition in ipairs(candidates) do
        local mode = mode_in(partition)
        names.partition = partition
        local bounds = bounds_for(names)
        local problem = first_problem(texts, bounds)
        if problem and mode == "enforce" then
            slurm.log_user("slurm-power: %s", problem)
            return REFUSED
        elseif problem and mode == "observe" then
            slurm.log_info("slurm-power: observe mode, would refuse: %s", problem)
        elseif mode == "enforce" and #candidates == 1 then
            note_cap(job, texts["gpu-power"], texts["power-tier"], bounds)
        end
    end
    return slurm.SUCCESS
end

-- Slurm's "not set" and "unlimited" are the two highest values of a 16-bit or 32-bit field.
local function given(number, top)
    return number and number > 0 and number < (top or 4294967294) and number or nil
end

-- The same forms as in slurm_power/slurm/parse_text.py, up to millions.
local COUNT_UNITS = { [""] = 1, k = 1024, kib = 1024, kb = 1e3, m = 2 ^ 20, mib = 2 ^ 20, mb = 1e6 }

-- Raises the count of each type in `most`. A shard or a share of MPS may be all of a GPU.
local function count_gpus(most, request, times)
    local counts = {}
    for item in (request or ""):lower():gmatch("[^,]+") do
        local name, rest = item:gsub("^%s*gres[:/]", ""):match("^(%a+)(.*)")
        if (name == "gpu" or name == "shard" or name == "mps") and (rest == "" or rest:find("^[:=]")) then
            local kind, number, unit = rest:match("^(.-)[:=]%s*%+?(%d+)(%a*)$")
            local is_count = COUNT_UNITS[unit] ~= nil
            kind = is_count and kind or rest
            local count = is_count and name ~= "mps" and tonumber(number) * COUNT_UNITS[unit] or 1
            counts[kind] = (counts[kind] or 0) + count
        end
    end
    for kind, count in pairs(counts) do
        most[kind] = math.max(most[kind] or 0, count * times)
    end
end

-- Slurm has not placed the job yet, so each task may need a node of its own.
local function most_nodes(job)
    local least, tasks, node_tasks = given(job.min_nodes), given(job.num_tasks), given(job.ntasks_per_node, 65534)
    local by_tasks = tasks and math.ceil(tasks / (node_tasks or 1))
    return math.max(least or 1, given(job.max_nodes) or by_tasks or 1)
end

local MAX_REQUEST_BYTES = 200

-- The most that the request could come to, or nothing if it does not tell. The prioritizer's first pass knows better.
local function gpus_of(job, names, partitions)
    local is_unknown = job.shared == 0 or (job.het_job_offset or 4294967294) ~= 4294967294
        or (job.req_nodes and not given(job.max_nodes))
    for _, name in ipairs(names) do
        is_unknown = is_unknown or (partitions[name] or {}).max_share == 0
    end
    local nodes, most, gpus = most_nodes(job), {}, 0
    local tasks_per_gpu = given(job.ntasks_per_tres, 65534)
    local tasks = given(job.num_tasks) or nodes * (given(job.ntasks_per_node, 65534) or tasks_per_gpu or 1)
    local sockets = nodes * (given(job.sockets_per_node, 65534) or 1)
    for unit, times in pairs({ job = 1, node = nodes, socket = sockets, task = tasks }) do
        local request = job["tres_per_" .. unit]
        if is_unknown or #(request or "") > MAX_REQUEST_BYTES then
            return nil
        end
        count_gpus(most, request, times)
    end
    for _, count in pairs(most) do
        gpus = gpus + count
    end
    return math.max(gpus, tasks_per_gpu and tasks / tasks_per_gpu or 0)
end

-- Notes of what only we see, which must outlast a restart. slurm_power/prioritizer/decide.py reads them too.

local SPARE_LINES = 1000
local NOTE_LASTS_S, USERS_NOTE_LASTS_S = 3600, 90 * 86400
local notes, lines_left = {}, SPARE_LINES
local known_bytes, checked_at = -1, nil -- the size of the file as we last left it, and when we last checked that

local function digits(number)
    return string.format("%.0f", number)
end

local function write_notes(how, keys)
    local file = io.open(settings.notes, how)
    if not file then
        return
    end
    for _, key in ipairs(keys) do
        local entry = notes[key]
        file:write(key, entry and " " .. digits(entry.time) .. " " .. digits(entry.value) or "", "\n")
    end
    known_bytes = file:seek("end") -- None after a failed write, when our memory is the better record.
    file:close()
end

-- Another controller writes the same file while it is in control.
local function catch_up()
    local file = io.open(settings.notes)
    if not file then
        return
    end
    local bytes = file:seek("end")
    if known_bytes and bytes ~= known_bytes and file:seek("set") then
        notes, lines_left = {}, SPARE_LINES
        for name, rest in (file:read("*a") or ""):gmatch("(%S+)([^\n]*)\n") do
            local time, value = rest:match("^ (%d+) (%-?%d+)$")
            notes[name], lines_left = time and { time = tonumber(time), value = tonumber(value) }, lines_left - 1
        end
    end
    known_bytes = bytes
    file:close()
end

-- Returns the value and when it was noted, or nothing.
local function noted(key)
    if checked_at ~= os.time() then
        checked_at = os.time()
        catch_up()
    end
    local entry = notes[key] or {}
    return entry.value, entry.time
end

-- slurm.jobs may lack the newest jobs, and its records may be freed ones, so only its keys are read.
local function forget_old_notes()
    local kept = {}
    for key, entry in pairs(notes) do
        local is_users = key:find("^user:")
        local is_young = os.time() - entry.time < (is_users and USERS_NOTE_LASTS_S or NOTE_LASTS_S)
        if is_young or (not is_users and slurm.jobs[key:match("%d*$")]) then
            kept[#kept + 1] = key
        else
            notes[key] = nil
        end
    end
    write_notes("w", kept)
    lines_left = #kept + SPARE_LINES
end

-- With no value, it takes the note away.
local function note(key, value)
    local old, time = noted(key)
    if old == value and (not value or os.time() - time < NOTE_LASTS_S) then
        return
    end
    notes[key], lines_left = value and { time = os.time(), value = value }, lines_left - 1
    write_notes("a", { key })
    if lines_left < 0 then
        forget_old_notes()
    end
end

local function user_key(uid, factor)
    return "user:" .. digits(uid) .. ":" .. digits(factor)
end

-- From a strength of 1,000 up, as in slurm_power/prioritizer/decide.py.
local function looks_ours(factor)
    return factor % 10 == 7 and factor <= settings.strength
end

-- A new job has no id yet, so the site's own factor is noted for its user.
local function note_sites_factor(job)
    if job.site_factor and job.site_factor > 0 and looks_ours(job.site_factor) then
        note(user_key(job.user_id, job.site_factor), job.site_factor)
    end
end

-- The format is that of slurm_power/prioritizer/first_factors.py.
local function read_first_factors()
    local file = io.open(settings.first_factors)
    local text = file and file:read(65536) or ""
    if file then
        file:close()
    end
    local valid_until, names, rows = text:match("^1 (%d+)\n([^\n]*)\n(.*)")
    return { valid_until = tonumber(valid_until or 0), names = " " .. (names or "") .. " ", rows = rows }
end

local first_factors, first_factors_read_at = nil, 0

local function first_factor_for(minutes, gpus)
    local chosen
    for limit, factors in first_factors.rows:gmatch("(%d+) ([^\n]+)") do
        chosen = factors
        if tonumber(limit) >= minutes then
            break
        end
    end
    local factor, size = nil, 1
    for word in chosen:gmatch("%d+") do
        factor = tonumber(word)
        if size >= gpus then
            break
        end
        size = size * 2
    end
    return factor
end

local function has_first_factors(names)
    if not settings.first_factors then
        return false
    end
    local now = os.time()
    if math.abs(now - first_factors_read_at) >= 2 then
        first_factors, first_factors_read_at = read_first_factors(), now
    end
    for _, name in ipairs(names) do
        if now > first_factors.valid_until or not first_factors.names:find(" " .. name .. " ", 1, true) then
            return false
        end
    end
    return true
end

local function give_first_factor(job, partitions)
    -- sprio hides a job that is not eligible, so its factor could not be taken back.
    local must_wait = job.priority == 0 or (job.dependency or "") ~= "" or (job.begin_time or 0) > 0
    local names = partitions_of(job, partitions)
    if must_wait or job.site_factor ~= 4294967294 or not has_first_factors(names) then
        return
    end
    local minutes = job.time_limit
    if minutes == 4294967294 then
        minutes = 0
        for _, name in ipairs(names) do
            local partition = partitions[name] or {}
            minutes = math.max(minutes, given(partition.default_time) or given(partition.max_time) or math.huge)
        end
    end
    local gpus = gpus_of(job, names, partitions)
    local factor = gpus and first_factor_for(given(minutes) or math.huge, gpus)
    if factor and not noted(user_key(job.user_id, factor)) then
        job.site_factor = factor
    end
end

-- The watchdog's favours to a requeued job: a boost by Nice, and a reservation of its nodes.

local NICE_OFFSET = 2147483648
local NOT_NOW = 2020 -- "Job can not be altered now, try again later", which is all that Slurm 22.05 shows
local NO_ACCESS = 2052 -- "Access denied to requested reservation"

local function read_own_uid()
    local file = io.open("/proc/self/status")
    local uid = file and (file:read(4096) or ""):match("\nUid:%s*(%d+)")
    if file then
        file:close()
    end
    return tonumber(uid or 0)
end

local SLURM_UID = read_own_uid()

-- Our daemons run as one of these.
local function is_admin(uid)
    return uid == 0 or uid == SLURM_UID
end

-- The first of our reservations in a list, and the id of the job that it is for, if any.
local function our_reservation(names)
    for name in (names or ""):lower():gmatch("[^,%s]+") do
        if name:sub(1, #settings.reservation_prefix) == settings.reservation_prefix then
            return name, tonumber(name:match("^job%-(%d+)$", #settings.reservation_prefix + 1) or "")
        end
    end
end

local function refuse_entry(name, for_job)
    local purpose = for_job and string.format("the restart of job %.0f", for_job) or "slurm-power's own use"
    local text = "the reservation " .. shown(name) .. " is only for " .. purpose .. "; do not ask for it"
    slurm.log_user("slurm-power: %s", text)
    return NO_ACCESS
end

local function check_new_reservation(job, uid)
    local name, for_job = our_reservation(job.reservation)
    if not name or (is_admin(uid) and not for_job) then
        return nil
    elseif for_job and (job.environment or {}).SLURM_JOB_RESERVATION == job.reservation then
        job.reservation = "" -- A restarted job's script passes on a reservation that its user never asked for.
        return nil
    end
    return refuse_entry(name, for_job)
end

-- Not even its own job may enter by itself, or it could leave, grow and come back.
local function check_moved_reservation(job, record, uid)
    local name, for_job = our_reservation(job.reservation)
    if not name or job.reservation == record.resv_name then
        return nil
    end
    local is_its_job = job.reservation == name and (for_job == record.job_id or for_job == record.het_job_id)
    if not (is_admin(uid) and (is_its_job or not for_job)) then
        return refuse_entry(name, for_job)
    end
end

-- Lua cannot list what an update holds. So these are all the fields of a job's request, each with its value when it is
-- left alone. Slurm applies an update field by field and stops at an error, so their place beside Nice matters.
local TEXT, NO_VAL16, NO_VAL, NO_VAL64 = false, 65534, 4294967294, 2 ^ 64
local BEFORE_NICE = {
    account = TEXT, partition = TEXT, qos = TEXT, req_nodes = TEXT, min_nodes = NO_VAL, max_nodes = NO_VAL,
    num_tasks = NO_VAL, min_cpus = NO_VAL, max_cpus = NO_VAL, pn_min_cpus = NO_VAL16, cpus_per_task = NO_VAL16,
    tres_per_job = TEXT, tres_per_node = TEXT, tres_per_socket = TEXT, tres_per_task = TEXT, cpus_per_tres = TEXT,
    mem_per_tres = TEXT, ntasks_per_tres = NO_VAL16, req_switch = NO_VAL, mcs_label = TEXT,
}
local AFTER_NICE = {
    pn_min_memory = NO_VAL64, pn_min_tmp_disk = NO_VAL, sockets_per_node = NO_VAL16, cores_per_socket = NO_VAL16,
    threads_per_core = NO_VAL16, ntasks_per_node = NO_VAL16, ntasks_per_socket = NO_VAL16, shared = NO_VAL16,
    contiguous = NO_VAL16, features = TEXT, prefer = TEXT, licenses = TEXT, clusters = TEXT, network = TEXT,
}

local function sets_any(job, fields)
    for field, left_alone in pairs(fields) do
        local value = job[field]
        if value ~= nil and value ~= left_alone then
            return true
        end
    end
    return false
end

local function is_longer(job, record)
    return job.time_limit ~= NO_VAL and job.time_limit > record.time_limit
end

local function is_started(record)
    local state = record.job_state % 256
    return state == 1 or state == 2
end

-- An update of a whole array or heterogeneous job is one request for all its records, with whatever we write in it.
local function is_single(record)
    return record.array_job_id == 0 and record.het_job_id == 0
end

local function label(record)
    if record.array_job_id ~= 0 and record.array_task_id ~= NO_VAL then
        return string.format("%.0f_%.0f", record.array_job_id, record.array_task_id)
    end
    return digits(record.het_job_id ~= 0 and record.het_job_id or record.job_id)
end

local function is_boost(nice)
    return math.abs(nice - NICE_OFFSET + settings.boost) <= settings.boost_spread
end

local function is_boosted(record)
    return record.restart_cnt > 0 and is_boost(record.nice)
end

-- Slurm shows a requeued job with its last run's nodes, so only we can see that it asks for a wider range.
local function check_range(job, record, tasks)
    -- From 26.05, which has sluid, a job that names no nodes has its tasks for a maximum. Our daemons then name those.
    if record.sluid ~= nil and tasks ~= nil and tasks == record.max_nodes then
        return nil
    end
    local is_favour = is_boost(job.nice) or select(2, our_reservation(job.reservation)) ~= nil
    local had, may_get = record.total_nodes or 0, record.max_nodes or 0
    if is_favour and record.restart_cnt > 0 and had > 0 and may_get > had and may_get < NO_VAL then
        slurm.log_user("slurm-power: this job may get more nodes than it had, so it waits its turn")
        return NOT_NOW
    end
end

-- Returns a refusal, or else the Nice that ends the boost, or neither.
local function check_favours(job, record, uid)
    local has_boost, has_nodes = is_boosted(record), select(2, our_reservation(record.resv_name)) ~= nil
    if is_started(record) or not (has_boost or has_nodes) then
        return nil
    end
    local is_early = sets_any(job, BEFORE_NICE) or is_longer(job, record)
    -- With these a user could save the favour for later, or use one that outlived a cancellation.
    local is_retimed = not is_admin(uid) and (job.begin_time ~= 0 or job.dependency ~= nil)
    if not (is_early or is_retimed or sets_any(job, AFTER_NICE)) then
        return nil
    end
    local own_nice = record.nice + settings.boost
    local is_sure = is_admin(uid) or not is_early
    -- Lua cannot take a job out of its reservation, and a user's update cannot set a negative Nice.
    local leaves = not has_nodes or job.reservation == ""
    local gives_up = not has_boost or (job.nice ~= NO_VAL and job.nice ~= record.nice)
    if is_sure and leaves and gives_up then
        return nil
    elseif is_sure and leaves and is_single(record) and (is_admin(uid) or own_nice >= NICE_OFFSET) then
        return nil, own_nice
    end
    local step = "scontrol update JobId=" .. label(record) .. " Nice=0" .. (has_nodes and " Reservation=" or "")
    local text = "this job goes first after a node's fault, but only as it was; to change it, first run `" .. step .. "`"
    slurm.log_user("slurm-power: %s", text)
    return NOT_NOW
end

-- Site factors: the prioritizer's writes never replace another's.

local HAD_OURS, HAD_ANOTHERS = 0, 1

local function factor_of(record)
    return record.site_factor ~= NO_VAL and record.site_factor or 0
end

local function had_key(record)
    return "had:" .. digits(factor_of(record)) .. ":" .. digits(record.array_job_id)
end

local function is_split_task(record)
    return record.array_job_id ~= 0 and record.array_job_id ~= record.job_id
end

-- A task leaves its array's record unseen, with a new id and the factor of that moment. So until somebody updates the
-- task, it goes by whose that factor was in the array. A SiteFactor since then may have been the same value again.
local function has_inherited_anothers(record)
    if not is_split_task(record) or noted("written:" .. digits(record.job_id)) then
        return false
    end
    local present, before, had = factor_of(record), noted(digits(record.array_job_id)), noted(had_key(record))
    return before == 0 or had == HAD_ANOTHERS or (had ~= HAD_OURS and (before or present) ~= present)
end

-- Slurm hides an update's SiteFactor from us. So we note the factor that a job had before anybody but the prioritizer
-- updated it. If it has another one later, one of those updates has set that.
local function has_anothers_factor(record)
    local present, before = factor_of(record), noted(digits(record.job_id))
    if present == 0 then
        return false
    elseif noted(user_key(record.user_id, present)) then
        return true
    elseif before then
        return before ~= present
    end
    return has_inherited_anothers(record)
end

-- Before each update of an array's own record, for the tasks that have left with its factor.
local function note_arrays_factor(record)
    if record.array_job_id == record.job_id and factor_of(record) ~= 0 then
        local is_anothers = noted(had_key(record)) == HAD_ANOTHERS or has_anothers_factor(record)
        note(had_key(record), is_anothers and HAD_ANOTHERS or HAD_OURS)
    end
end

local OTHER_FIELDS = {
    priority = NO_VAL, nice = NO_VAL, reservation = TEXT, begin_time = 0, end_time = 0, dependency = TEXT,
    time_limit = NO_VAL, time_min = NO_VAL, exc_nodes = TEXT, array_inx = TEXT, requeue = NO_VAL16,
    reboot = NO_VAL16, delay_boot = NO_VAL, wait4switch = NO_VAL, name = TEXT, comment = TEXT, admin_comment = TEXT,
    extra = TEXT, wckey = TEXT, work_dir = TEXT, std_in = TEXT, std_out = TEXT, std_err = TEXT, mail_user = TEXT,
    mail_type = NO_VAL16, tres_bind = TEXT, tres_freq = TEXT,
}

-- An admin's update in which we see nothing is a SiteFactor, which may be the very one that the job has.
local function sets_factor(job, uid)
    local resets_age = math.floor((job.bitflags or 0) / 2 ^ 21) % 2 == 1 -- ResetAccrueTime
    return is_admin(uid)
        and not (resets_age or sets_any(job, OTHER_FIELDS) or sets_any(job, BEFORE_NICE) or sets_any(job, AFTER_NICE))
end

local function note_factor(record, is_set)
    local key, present = digits(record.job_id), factor_of(record)
    note_arrays_factor(record)
    if is_set or present == 0 then
        note(key, 0)
    elseif not noted(key) then
        note(key, has_inherited_anothers(record) and 0 or present)
    end
end

-- The prioritizer names the factor that it has read in place of a partition, so that its update fails without us.
-- The name moves to a field that updates ignore, where the next record of an array finds it.
local function take_condition(job, uid)
    local prefix = settings.if_factor
    if not is_admin(uid) then
        return nil
    elseif (job.partition or ""):sub(1, #prefix) == prefix then
        job.acctg_freq, job.partition = job.partition, ""
    end
    local name = job.acctg_freq or ""
    return name:sub(1, #prefix) == prefix and name:sub(#prefix + 1) or nil
end

local function may_replace(record, condition)
    local is_hidden = record.direct_set_prio ~= 0 and record.priority ~= 0 -- by an admin's Priority
    if tonumber(condition) ~= factor_of(record) or is_hidden or has_anothers_factor(record) then
        return false
    end
    note_arrays_factor(record)
    if is_split_task(record) then
        note("written:" .. digits(record.job_id), 1)
    end
    note(digits(record.job_id), nil)
    return true
end

-- Otherwise a job could be submitted small, and start large before the prioritizer's next pass.
local function drop_outgrown_factor(job, record)
    local is_ours = job.site_factor == NO_VAL and looks_ours(factor_of(record)) and not has_anothers_factor(record)
    if is_ours and is_single(record) and (sets_any(job, BEFORE_NICE) or is_longer(job, record)) then
        if has_first_factors(partitions_of(record, {})) then
            job.site_factor = 0
        end
    end
end

-- On Slurm 22.05, a job keeps the GPUs of its --ntasks-per-gpu when it loses tasks. It had a CPU for each at least.
local function note_cpus(job, record, uid)
    local is_changed = job.num_tasks ~= NO_VAL or job.min_cpus ~= NO_VAL
    if is_changed and (uid == record.user_id or is_admin(uid)) and not wants_gpus(record) then
        local key = "cpus:" .. digits(record.array_job_id ~= 0 and record.array_job_id or record.job_id)
        if not noted(key) then
            note(key, record.min_cpus)
        end
    end
end

local function follow_update(job, record, uid, is_factor_set)
    note_factor(record, is_factor_set)
    if not is_started(record) then
        drop_outgrown_factor(job, record)
        note_cpus(job, record, uid)
    end
end

-- On some releases our daemons name the tasks that a job already has. That is no change of size, and is kept out of
-- sight. A job's record does not show its tasks, so we go by what else the update sets.
local function take_unchanged_tasks(job, uid)
    local is_like_ours = job.begin_time ~= 0 or job.nice ~= NO_VAL or job.reservation ~= nil or job.dependency ~= nil
    if is_admin(uid) and is_like_ours and job.num_tasks ~= NO_VAL then
        local tasks = job.num_tasks
        job.num_tasks = NO_VAL
        return tasks
    end
end

-- The hooks.

local site_submit, site_modify = slurm_job_submit, slurm_job_modify
if type(site_submit) ~= "function" then
    slurm.log_info("slurm-power: the filter is not active; move its line below slurm_job_submit's definition")
    return
end

-- Our own error refuses nothing.
local function guarded(step, ...)
    local ok, result, more = pcall(step, ...)
    if ok then
        return result, more
    end
    slurm.log_info("slurm-power: the filter failed, so the request is accepted: %s", tostring(result))
end

function slurm_job_submit(job, partitions, uid)
    local verdict = site_submit(job, partitions, uid)
    if verdict ~= nil and verdict ~= slurm.SUCCESS then
        return verdict
    end
    guarded(note_sites_factor, job)
    local refusal = guarded(check_new_reservation, job, uid)
    if refusal or settings.mode == "off" then
        return refusal or verdict
    end
    verdict = guarded(check, job, partitions)
    if verdict == slurm.SUCCESS then
        guarded(give_first_factor, job, partitions)
    end
    return verdict or slurm.SUCCESS
end

if type(site_modify) ~= "function" then
    slurm.log_info("slurm-power: the filter sees no updates; move its line below slurm_job_modify's definition")
    return
end

-- We judge what was asked, and not what the site's function adds to every update, our daemons' included.
local function modify(job, record, partitions, uid, tasks)
    local condition = guarded(take_condition, job, uid)
    if condition then
        if not guarded(may_replace, record, condition) then
            return NOT_NOW
        end
        return site_modify(job, record, partitions, uid)
    end
    local refusal, nice = guarded(check_favours, job, record, uid)
    refusal = refusal or guarded(check_moved_reservation, job, record, uid) or guarded(check_range, job, record, tasks)
    if refusal then
        return refusal
    end
    local is_factor_set = guarded(sets_factor, job, uid)
    local verdict = site_modify(job, record, partitions, uid)
    if verdict == nil or verdict == slurm.SUCCESS then
        guarded(follow_update, job, record, uid, is_factor_set)
    end
    if nice then
        job.nice = nice
    end
    return verdict
end

function slurm_job_modify(job, record, partitions, uid)
    local tasks = guarded(take_unchanged_tasks, job, uid)
    local verdict = modify(job, record, partitions, uid, tasks)
    if tasks and job.num_tasks == NO_VAL then
        job.num_tasks = tasks
    end
    return verdict
end
