{{ include "nodebaton.daemonset" (dict "root" . "trusted" true) }}
{{- if ne (toString .Values.trustedNodes) "all" }}
---
{{ include "nodebaton.daemonset" (dict "root" . "trusted" false) }}
{{- end }}
