base: Qwen/Qwen2.5-1.5B-Instruct
experts:
  sql: ./sql-expert
  support: {checkpoint: ./support-expert, about: refunds and deliveries}
tasks:
  - name: sql
    expert: sql
    kind: generation
    chat: true
    data: sql.jsonl            # columns `prompt` and `answer`, or `messages`
    scorer: exact-match
  - name: support              # it has no rows, so its expert writes prompts
    expert: support
    kind: generation
    chat: true
