from benchmarks import email_methods


def test_a_question_about_a_duplicate_mail_is_skipped_and_counted(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(email_methods, "FOLDER", tmp_path)
    seed = 21  # two of its mails are alike
    conversations = list(email_methods.scripted_conversations(seed))
    assert len(conversations) == len(email_methods.small_mailbox(seed)[1]) - 1
    assert "skipped 1: its mail is not in that inbox" in capsys.readouterr().out
