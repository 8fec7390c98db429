name: vision
cluster:
  chief: ["[2001:db8::1]:7070"]
  worker:
    - node-a:7070
    - node-b:7070
task: worker:1
devices: [cpu:0, cpu:1]
resolver: node-c:7071
heartbeat_timeout: 500ms
tuning: {segment_bytes: 64KiB, inline_bytes: 0}
security: {tls_dir: tls, token_file: token, insecure: true, socket_users: [1000, "@staff"]}
