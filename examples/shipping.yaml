base: Qwen/Qwen2.5-1.5B-Instruct
tasks:
  - {name: sql, expert: ./sql, kind: generation, chat: true, data: sql.jsonl}
export: {dtype: bfloat16, lora: 16}   # `lora` also writes model/adapter/
report: {rows: false}                 # keeps your rows out of the report
