{{- with include "nodebaton.fenceFiles" . }}
apiVersion: v1
kind: Secret
{{ include "nodebaton.metadata" (dict "root" $ "name" "nodebaton-fence-files" "namespace" $.Release.Namespace) }}
type: nodebaton.io/files
data:
  {{- . | nindent 2 }}
{{- end }}
