def judge(reader, run, profile, baselines):
    return profile.findings
