-- A history as format 1 wrote it. Never change this file.
PRAGMA user_version = 1;
BEGIN TRANSACTION;
CREATE TABLE conversations (
        id TEXT PRIMARY KEY, owner TEXT NOT NULL, used_at REAL NOT NULL, body BLOB NOT NULL
    );
INSERT INTO "conversations" VALUES('conv_1','',1.79819144064471960072e+09,CAST('{"object":"conversation","id":"conv_1","created_at":1798190000,"metadata":{"topic":"weather"}}' AS BLOB));
CREATE TABLE items (
        place INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT NOT NULL, owner TEXT NOT NULL, body BLOB NOT NULL,
        conversation_id TEXT REFERENCES conversations ON DELETE CASCADE,
        response_id TEXT REFERENCES responses ON DELETE CASCADE
    );
INSERT INTO "items" VALUES(1,'msg_1','',CAST('{"type":"message","id":"msg_1","role":"user","content":[{"type":"input_text","text":"Weather?"}],"status":"completed"}' AS BLOB),'conv_1',NULL);
INSERT INTO "items" VALUES(2,'rs_1','',CAST('{"type":"reasoning","id":"rs_1","content":[{"type":"reasoning_text","text":"Hm"}],"summary":[],"status":"completed"}' AS BLOB),'conv_1',NULL);
INSERT INTO "items" VALUES(3,'fc_1','',CAST('{"type":"function_call","id":"fc_1","call_id":"call_1","name":"weather","arguments":"{}","status":"completed"}' AS BLOB),'conv_1',NULL);
INSERT INTO "items" VALUES(4,'fco_1','',CAST('{"type":"function_call_output","id":"fco_1","call_id":"call_1","output":"rain","status":"completed"}' AS BLOB),NULL,'resp_1');
INSERT INTO "items" VALUES(5,'msg_2','',CAST('{"type":"message","id":"msg_2","role":"assistant","content":[{"type":"output_text","text":"Rain","annotations":[],"logprobs":[]}],"status":"completed"}' AS BLOB),NULL,'resp_1');
INSERT INTO "items" VALUES(6,'fco_1','',CAST('{"type":"function_call_output","id":"fco_1","call_id":"call_1","output":"rain","status":"completed"}' AS BLOB),'conv_1',NULL);
INSERT INTO "items" VALUES(7,'msg_2','',CAST('{"type":"message","id":"msg_2","role":"assistant","content":[{"type":"output_text","text":"Rain","annotations":[],"logprobs":[]}],"status":"completed"}' AS BLOB),'conv_1',NULL);
CREATE TABLE responses (
        id TEXT PRIMARY KEY, owner TEXT NOT NULL, used_at REAL NOT NULL, body BLOB NOT NULL,
        previous_id TEXT, conversation_id TEXT, conversation_end INTEGER
    );
INSERT INTO "responses" VALUES('resp_1','',1.79819144064443254475e+09,CAST('{"object":"response","id":"resp_1","created_at":1798191440,"model":"tiny","status":"completed","output":[{"type":"message","id":"msg_2","role":"assistant","content":[{"type":"output_text","text":"Rain","annotations":[],"logprobs":[]}],"status":"completed"}],"error":null,"incomplete_details":null,"usage":null,"instructions":null,"previous_response_id":null,"conversation":{"id":"conv_1"},"store":true,"metadata":{},"max_output_tokens":null,"temperature":1.0,"top_p":1.0,"tools":[],"tool_choice":"auto","parallel_tool_calls":true,"text":{"format":{"type":"text"}},"reasoning":{"effort":null},"truncation":"disabled"}' AS BLOB),NULL,'conv_1',3);
CREATE INDEX conversations_by_use ON conversations (used_at);
CREATE INDEX responses_by_use ON responses (used_at);
CREATE INDEX responses_by_previous ON responses (previous_id);
CREATE INDEX items_by_id ON items (id);
CREATE INDEX items_by_conversation ON items (conversation_id);
CREATE INDEX items_by_response ON items (response_id)
    ;
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('items',7);
COMMIT;
