-- A history that the released code wrote, as SQLite dumps it.
BEGIN TRANSACTION;
CREATE TABLE events (
        sequence INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT NOT NULL UNIQUE, time REAL NOT NULL,
        node TEXT, job_id INTEGER, record TEXT NOT NULL);
INSERT INTO "events" VALUES(1,'a1',1700000600.0,'n1',NULL,'{"type":"event","kind":"drain","summary":"n1 drained: xid79 gpu0 off the bus","node":"n1","job_id":null,"incident":1,"details":{"code":"xid79","meaning":"off the bus","action":"requeue","stages":{"detected_s":0.5}},"time":1700000600.0,"id":"a1","revision":1}');
INSERT INTO "events" VALUES(2,'a2',1700000601.0,'n1',7,'{"type":"event","kind":"job_held","summary":"job 5_2 is held","node":"n1","job_id":7,"incident":1,"details":{"attempt":0,"cause":"xid79","is_job_suspect":true},"time":1700000601.0,"id":"a2","revision":0}');
CREATE TABLE jobs (
        job_id INTEGER PRIMARY KEY, label TEXT NOT NULL, parent_id INTEGER, uid INTEGER NOT NULL,
        seen_at REAL NOT NULL);
INSERT INTO "jobs" VALUES(7,'5_2',5,1000,1700000000.0);
CREATE TABLE power (
        minute INTEGER PRIMARY KEY, names_id INTEGER NOT NULL, size INTEGER NOT NULL, version INTEGER NOT NULL,
        figures BLOB NOT NULL, limits BLOB NOT NULL DEFAULT x'');
INSERT INTO "power" VALUES(28333340,1,108,1,X'D033D02F6534E23000',X'01789CBB607EC1D841CD4109000FFC02D3');
CREATE TABLE power_names (id INTEGER PRIMARY KEY, names BLOB NOT NULL);
INSERT INTO "power_names" VALUES(1,X'789C2B2A2830E42A02120A3E86001A7803AE');
CREATE TABLE runs (
        job_id INTEGER NOT NULL, attempt INTEGER NOT NULL, started_at REAL NOT NULL, uid INTEGER NOT NULL,
        record TEXT NOT NULL, PRIMARY KEY (job_id, attempt, started_at));
INSERT INTO "runs" VALUES(7,0,1700000001.0,1000,'{"type":"run_summary","job_id":7,"attempt":0,"started_at":1700000001.0,"seconds":599.0,"ending":"node_fault","steps":100,"flops_per_step":null,"gpus":null,"startup_s":20.0,"blocked_s":null,"lost_s":null,"version":1}');
CREATE TABLE unsummed (job_id INTEGER PRIMARY KEY, ended_at REAL NOT NULL, due_at REAL NOT NULL);
INSERT INTO "unsummed" VALUES(7,1700000600.0,1700000720.0);
CREATE TABLE usage (
        job_id INTEGER NOT NULL, node TEXT NOT NULL, started_at REAL NOT NULL, sequence INTEGER NOT NULL,
        open_since REAL, record TEXT NOT NULL, PRIMARY KEY (job_id, node, started_at));
INSERT INTO "usage" VALUES(7,'n1',1700000000.0,3,NULL,'{"type":"usage","job_id":7,"attempt":0,"node":"n1","uid":1000,"started_at":1700000000.0,"sequence":3,"seconds":600.0,"has_ended":true,"gpus":["GPU-a"],"cap_w":450,"tier":"flexible","mode":"enforce","energy_j":240000.0,"energy_is_estimate":false,"limits":[{"watts":450,"source":"flag","seconds":500.0,"device":null,"watched_s":500.0,"bound_s":400.0},{"watts":300,"source":"dimmer","seconds":100.0,"device":"rpp1","watched_s":100.0,"bound_s":100.0}],"account":"ml","paces":[[0,600.0,590.0,1980,885000,250000,{"power":500.0}]]}');
INSERT INTO "usage" VALUES(8,'n2',1700000060.0,1,1700000090.0,'{"type":"usage","job_id":8,"attempt":1,"node":"n2","uid":1001,"started_at":1700000060.0,"sequence":1,"seconds":30.0,"has_ended":false,"gpus":["GPU-b"],"cap_w":null,"tier":"normal","mode":"enforce","energy_j":null,"energy_is_estimate":false,"limits":[],"account":"","paces":[]}');
CREATE INDEX events_by_time ON events (time);
CREATE INDEX events_by_job ON events (job_id) WHERE job_id IS NOT NULL;
CREATE INDEX usage_open ON usage (open_since) WHERE open_since IS NOT NULL;
CREATE INDEX usage_by_time ON usage (started_at);
CREATE INDEX jobs_by_label ON jobs (label);
CREATE INDEX jobs_by_parent ON jobs (parent_id) WHERE parent_id IS NOT NULL;
CREATE INDEX usage_by_length ON usage (json_extract(record, '$.seconds'));
CREATE INDEX runs_by_time ON runs (started_at);
CREATE INDEX power_sizes ON power (minute, size, names_id);
CREATE INDEX events_by_incident ON events (json_extract(record, '$.incident'))
        WHERE json_extract(record, '$.incident') IS NOT NULL;
CREATE INDEX events_by_node ON events (node, time) WHERE node IS NOT NULL;
CREATE INDEX jobs_by_time ON jobs (seen_at);
CREATE INDEX unsummed_by_time ON unsummed (ended_at);
CREATE INDEX unsummed_by_turn ON unsummed (due_at);
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('events',2);
COMMIT;
PRAGMA user_version=7;
