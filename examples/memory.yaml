base: meta-llama/Llama-3.2-3B-Instruct
tasks:
  - {name: sql, expert: ./sql, kind: generation, chat: true, data: sql.jsonl}
  - {name: support, expert: ./support, kind: generation, chat: true, data: support.jsonl}
method: {anchor: average, moments: compact, rank: 32}
polish: {rank: 8}
resources: {workers: 1}
