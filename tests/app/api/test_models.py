def test_only_codex_is_sent_its_catalog(client):
    plain = client.get("/v1/models").json()
    probed = client.get("/v1/models?client_version=0.177.3").json()
    [card], [entry] = plain["data"], probed.pop("models")
    assert probed == plain
    assert (entry["slug"], entry["context_window"]) == (card["id"], card["context_length"])
    assert (entry["input_modalities"], entry["apply_patch_tool_type"]) == (["text"], "freeform")
    assert entry["truncation_policy"] == {"mode": "tokens", "limit": card["context_length"] // 8}
